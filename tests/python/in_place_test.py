"""Writes in place give the right values and gradients or an error: beside checkpoints, views and shared memory."""

import gc
import weakref
from functools import partial
from typing import Any

import numpy as np
import pytest

import tapeline as tl


def doubled_square(parts: list[tl.Tensor]) -> tl.Tensor:
    parts[0] *= 2
    return parts[0] * parts.pop()


@pytest.mark.parametrize(
    ("use", "slope"),
    [
        (lambda x, h: tl.checkpoint(lambda a, s: a * s * s, x, h), 3),
        (lambda x, h: tl.checkpoint(lambda a, s: a * s * s, x, s=h), 3),
        (lambda x, h: tl.checkpoint(lambda a, s: a * s["k"][0] ** 2, x, {"k": (h,)}), 3),
        (lambda x, h: tl.checkpoint(lambda a: a * h * h, x), 3),
        (lambda x, h: tl.checkpoint(lambda a: tl.checkpoint(lambda b: b * h, a) * h, x), 3),
        (lambda x, h: tl.checkpoint(doubled_square, [h]), 8),
        (lambda x, h: tl.checkpoint(lambda: h.mul_(2) * h) + tl.checkpoint(lambda: h * h), 16),
    ],
)
def test_a_checkpoint_sees_tensors_as_they_were(use: Any, slope: int) -> None:
    x = tl.ones(1, requires_grad=True)
    h = x * 1
    y = use(x, h)
    h += 1
    before = h.item()
    assert (tl.grad(y, x)[0].item(), h.item()) == (slope, before)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, m: tl.checkpoint(lambda a, s: a * (s + 1), x, s=m),
        lambda x, m: tl.checkpoint(lambda a, s: a * (s[0] + 1), x, [m]),
        lambda x, m: tl.checkpoint(lambda a: a * (m + 1), x),
        lambda x, m: tl.checkpoint(partial(lambda s, a: a * (s + 1), m), x),
    ],
)
def test_a_checkpoint_refuses_what_was_overwritten(use: Any) -> None:
    mask = tl.ones(1)
    y = use(tl.ones(1, requires_grad=True), mask)
    mask.zero_()
    with pytest.raises(tl.Error, match="overwritten"):
        y.backward()


def test_a_residual_checkpoint_is_freed_without_backward() -> None:
    h = tl.ones(1, requires_grad=True) * 1
    h += tl.checkpoint(tl.exp, h)
    watched = weakref.ref(h)
    del h
    gc.collect()
    assert watched() is None


def test_data_can_be_swapped_and_put_back() -> None:
    p, q = tl.ones(1, requires_grad=True), tl.zeros(1)
    old, follower = p.data, p.detach()
    p.data += 1
    p.data = old * 3
    assert (p.item(), old.item()) == (6, 2)
    with pytest.raises(tl.Error, match="clone"):
        p.data = follower
    p.data = old
    p.data, q.data = q.data, p.data
    assert (p.item(), q.item()) == (0, 2)


def test_shared_memory_may_overlap() -> None:
    for write in tl.Tensor.copy_, tl.Tensor.add_, lambda a, b: a.__setitem__(..., b), lambda a, b: tl.neg(b, out=a):
        array, own = np.arange(100, dtype=np.float32), tl.arange(100.0)
        write(tl.from_dlpack(array)[1:], tl.from_dlpack(array[:-1]))
        write(own[1:], own[:-1].clone())
        assert array.tolist() == own.tolist()


def test_shared_memory_refuses_a_write_on_the_tape() -> None:
    lent = tl.zeros(2)
    array = np.from_dlpack(lent)
    for shared in lent, tl.from_dlpack(array), tl.from_dlpack(array)[None]:
        with pytest.raises(tl.Error, match="another library"):
            shared += tl.ones(2, requires_grad=True)


def test_a_view_that_had_to_copy_refuses_writes() -> None:
    y = tl.conv(tl.ones(1, 2, 2, 2), tl.ones(2, 2, 1, 1))
    flat = y.view(-1)
    for write in flat.zero_, flat[1:].chunk(2)[0].zero_, partial(flat.add_, 1), partial(flat.__setitem__, 0, 1):
        with pytest.raises(tl.Error, match="had to copy"):
            write()
    y.view(1, 2, 4)[0, 0] = 0
    assert (flat.sum().item(), y.sum().item()) == (16, 8)
