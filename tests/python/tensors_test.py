"""Tensors against NumPy: operators, methods, indexing, autograd, autocast and shared memory."""

import copy
import gc
import math
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from helpers import close, values

import tapeline as tl

X, Y = values(3, 4, 5), values(4, 5, seed=1)

SAME_IN_NUMPY = """
x + y; 2 - x; x * np.float32(3); 1 / y; -x; abs(x); x ** 2; x ** 3; abs(x) ** 0.3; 2 ** x; x @ y.T; x // 0.5; x % 1.5
x < y; 0 <= x; x == x; x != y; (x > 0) & (y > 0); (x > 0) | ~(y > 0); (x > 0) ^ (y > 0); Y + x; x - Y
x.sum(); x.sum(1); x.mean((0, 2)); x.max(); x.min(); x.argmax(); x.argmax(1); x.argmin(-1); x.cumsum(1)
(x > 1).any(1); (x > -1).all(0); x.reshape(-1, 5); x.reshape((5, 12)); x.flatten(); x[None].squeeze(); x.T
"""


@pytest.mark.parametrize("text", SAME_IN_NUMPY.replace("\n", ";").strip(";").split(";"))
def test_follows_numpy(text: str) -> None:
    ours, theirs = (
        eval(text.strip(), {"x": make(X), "y": make(Y), "Y": Y, "np": np}) for make in (tl.tensor, np.array)
    )
    close(ours, theirs)
    assert ours.numpy().dtype == theirs.dtype


METHODS: list[tuple[Callable[[tl.Tensor], tl.Tensor], Any]] = [
    (lambda x: x.var(1, keepdim=True), X.var(1, ddof=1, keepdims=True)),
    (lambda x: x.std(correction=0), X.std()),
    (lambda x: tl.amax(x, dims=(0, 1)), X.max((0, 1))),
    (lambda x: x.max(1).values, X.max(1)),
    (lambda x: x.min(dim=2, keepdim=True).indices, X.argmin(2, keepdims=True)),
    (lambda x: x.clamp(min=0), X.clip(0)),
    (lambda x: x.clamp(-1, 0.5), X.clip(-1, 0.5)),
    (lambda x: x.masked_fill(x < 0, 7), np.where(X < 0, 7, X)),
    (lambda x: x.sign() + x.ceil() + x.floor(), np.sign(X) + np.ceil(X) + np.floor(X)),
    (lambda x: x.softmax(1), np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    (lambda x: x.permute(2, 0, 1), X.transpose(2, 0, 1)),
    (lambda x: x.transpose(0, -1).movedim(0, 1), np.moveaxis(X.swapaxes(0, -1), 0, 1)),
    (lambda x: x.unsqueeze(1).expand(-1, 2, -1, -1), np.broadcast_to(X[:, None], (3, 2, 4, 5))),
    (lambda x: x.repeat(2, 1, 2, 3), np.tile(X, (2, 1, 2, 3))),
    (lambda x: x.flatten(1), X.reshape(3, 20)),
    (lambda x: x.flip(0, 2), X[::-1, :, ::-1]),
    (lambda x: x.chunk(2, -1)[1], X[..., 3:]),
    (lambda x: x.split([1, 3], 1)[1], X[:, 1:]),
    (lambda x: tl.stack(x.unbind(1)), X.swapaxes(0, 1)),
    (lambda x: tl.cat(list(x), 1), np.concatenate(list(X), 1)),
    (lambda x: tl.pad(x, (1, 2), "reflect"), np.pad(X, ((0, 0), (0, 0), (1, 2)), "reflect")),
    (lambda x: tl.max_pool(x, 2), X[..., :4].reshape(3, 4, 2, 2).max(-1)),
    (lambda x: tl.avg_pool(x, 5), X.mean(-1, keepdims=True)),
    (lambda x: tl.adaptive_avg_pool(x, 1), X.mean(-1, keepdims=True)),
    (lambda x: tl.interpolate(x, scale_factor=2), X.repeat(2, -1)),
    (lambda x: tl.linear(x, tl.tensor(Y), tl.ones(4)), X @ Y.T + 1),
    (lambda x: tl.conv(x, tl.ones(1, 4, 5)), X.sum((1, 2), keepdims=True)),
    (lambda x: tl.conv_transpose(x, tl.ones(4, 1, 2), stride=2), X.sum(1, keepdims=True).repeat(2, -1)),
    (lambda x: tl.pixel_shuffle(x, 4, 1), X.swapaxes(1, 2).reshape(3, 1, 20)),
    (lambda x: tl.layer_norm(x, 5, eps=0), (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True)),
    (lambda x: tl.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 0], X[:, 0]),
    (lambda x: tl.one_hot(x.argmax(1), 4), np.eye(4)[X.argmax(1)]),
    (lambda x: tl.mse_loss(x, 0 * x) + tl.l1_loss(x, 0 * x), (X**2).mean() + abs(X).mean()),
    (lambda x: tl.binary_cross_entropy_with_logits(x, 0 * x), np.log1p(np.exp(X)).mean()),
    (lambda x: tl.cross_entropy(0 * x, x.argmax(1)) + tl.focal_loss(0 * x, x.argmax(1), 0), 2 * math.log(4)),
]


@pytest.mark.parametrize(("function", "right"), METHODS)
def test_methods_and_ops(function: Callable[[tl.Tensor], tl.Tensor], right: Any) -> None:
    close(function(tl.tensor(X)), right)


def test_every_registered_op_is_there_by_name() -> None:
    assert all(callable(getattr(tl, name)) for name in tl.registered_ops())
    close(tl.find_op("sum")(tl.tensor(X), dims=1), X.sum(1))
    assert len(tl.find_op("conv_backward").call(tl.ones(1, 1, 2), tl.ones(1, 1, 2), tl.ones(1, 1, 1))) == 2
    with pytest.raises(ValueError, match="slope"):
        tl.find_op("leaky_relu")(tl.ones(1), slope=1)


def test_dtypes_follow_pytorch_and_lose_no_value() -> None:
    made = [tl.tensor(each) for each in (1.5, [1, 2], True, np.zeros(1), np.array([65535], ">u2"), np.int8(-3))]
    assert [each.dtype for each in made] == [tl.float32, tl.int64, tl.bool, tl.float64, tl.int32, tl.int16]
    assert made[4].item() == 65535 and tl.tensor(2**62 + 1).item() == 2**62 + 1
    assert tl.tensor(0.1, tl.float64).item() == 0.1 and tl.tensor(1 + 2**-9, tl.bfloat16).item() == 1
    assert (tl.arange(4) ** 2).tolist() == [0, 1, 4, 9] and (tl.arange(4) ** 5).dtype == tl.int64
    assert (tl.tensor([-7, 2**30 + 1]) // 2).tolist() == [-4, 2**29] and tl.arange(3).clamp(1).dtype == tl.int64
    foreign: Any = np.float16
    assert tl.zeros(1, dtype=foreign).dtype == tl.ones(1).to(foreign).dtype == tl.float16
    assert set(tl.randint(2, 5, 100).tolist()) == {2, 3, 4}
    assert f"{tl.tensor(0.25):.1%}" == "25.0%" and repr(tl.arange(2)) == "tensor([0, 1], dtype=int64)"
    with pytest.raises(ValueError, match="complex"):
        tl.tensor([1j])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_powers_of_integers_are_exact(dtype: Any) -> None:
    limit = min(np.iinfo(dtype).max, 2**53)
    pairs = [(base, exponent) for base in range(-12, 13) for exponent in range(70) if abs(base**exponent) <= limit]
    bases, exponents = (tl.tensor(np.array(each, dtype)) for each in zip(*pairs, strict=True))
    powers = bases**exponents
    assert powers.tolist() == [base**exponent for base, exponent in pairs] and powers.dtype == bases.dtype
    small = tl.tensor(np.arange(8, dtype=dtype))
    assert (small**4).tolist() == [0, 1, 16, 81, 256, 625, 1296, 2401] and (small**1).tolist() == small.tolist()
    assert (3**small).tolist() == [1, 3, 9, 27, 81, 243, 729, 2187]
    assert (small[1:3] ** -1).tolist() == [1, 0.5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_floor_division_and_remainder_are_exact(dtype: Any) -> None:
    tenths = [] if dtype is np.int64 else [0.1, -0.1, 0.7, 2.5]
    a = np.array([0, 1, -1, 7, -7, 9, 1000, *tenths], dtype)[:, None]
    b = np.array([1, 3, -3, 7, *tenths, *[math.inf] * bool(tenths)], dtype)
    for ours, right in [
        (tl.tensor(a) // tl.tensor(b), a // b),
        (tl.tensor(a) % tl.tensor(b), a % b),
        (7 // tl.tensor(b), 7 // b),
        (7 % tl.tensor(b), 7 % b),
    ]:
        np.testing.assert_array_equal(ours.numpy(), right, strict=True)


def test_a_remainder_has_gradients_and_serves_in_a_formula() -> None:
    a, b = tl.tensor(7.5, requires_grad=True), tl.tensor(2.0, requires_grad=True)
    assert [each.item() for each in tl.grad(a % b + a // b, [a, b])] == [1, -3]
    assert tl.register_op("sawtooth", expression=lambda x: x % 2)(a).item() == 1.5


INDICES: list[Any] = [
    1, (-1, 2), np.s_[1:, ::2], np.s_[..., None, 3], np.s_[:, 9:], np.s_[-2:, 1:3:2**70], [1, 0, -1], ([0, 1], [3, 1]),
    np.s_[:, [[0], [2]], [1, 4]], np.s_[[0, 2], :, [1, 3]], X > 0, np.s_[:, Y > 0], np.s_[..., Y[0] > 0], X > 9, [],
]  # fmt: skip


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("taped", [False, True])
def test_indexing_reads_and_writes(index: Any, taped: bool) -> None:
    ours = tl.tensor(index) if isinstance(index, np.ndarray | list) and len(index) else index
    leaf, new = tl.tensor(X, requires_grad=taped), tl.tensor(values(*X[index].shape, seed=2), requires_grad=taped)
    close(leaf[ours], X[index])
    x, right = leaf * 1, X.copy()
    x[ours], right[index] = new, new.numpy()
    close(x, right)
    if taped and new.numel():
        (x * tl.tensor(X)).sum().backward()
        right[...], right[index] = X, 0
        close(leaf.grad, right)
        close(new.grad, X[index])
    x[ours], right[index] = 2, 2
    close(x[ours], right[index])


def test_a_repeated_index_adds_up_gradients_and_a_shift_overlaps_safely() -> None:
    x = tl.zeros(3, requires_grad=True)
    x[[0, 0, 2]].sum().backward()
    close(x.grad, [2, 0, 1])
    y = tl.arange(4)
    y[1:] = y[:-1]
    y[2:] += 10
    assert y.tolist() == [0, 0, 11, 12]


@pytest.mark.parametrize("index", [3, (0, -5), [0, 3], (0, 0, 0, 0), 0.5, np.ones(2, bool)])
def test_a_wrong_index_is_an_index_error(index: Any) -> None:
    with pytest.raises(IndexError):
        tl.tensor(X)[index]


def test_writing_in_place_keeps_gradients_right_or_refuses() -> None:
    x, total = tl.tensor([1.0, 2.0], requires_grad=True), tl.zeros(())
    for power in (1, 2):
        total += (x**power).sum()
    total.backward()
    close(x.grad, [3, 5])
    with pytest.raises(RuntimeError, match="leaf"):
        x += 1
    with tl.no_grad():
        x -= 1
    close(x, [0, 1])
    y = x * 1
    view = y[:1]
    with pytest.raises(RuntimeError, match="shares the storage"):
        y += 1
    close(view, [0])


def test_scopes_nest_and_end_in_any_order() -> None:
    x = tl.ones(1, requires_grad=True)
    with tl.no_grad():
        assert not (x * 2).requires_grad
        with tl.enable_grad():
            assert (x * 2).requires_grad
    assert not tl.no_grad()(tl.grad_enabled)() and tl.grad_enabled()
    first, second = tl.autocast(), tl.autocast(dtype=tl.float16)
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert tl.autocast_dtype() is None


def test_autocast_follows_the_policies() -> None:
    with tl.autocast("cpu", dtype=tl.float16):
        low = tl.conv(tl.randn(1, 2, 4, 4), tl.randn(2, 2, 3, 3))
        assert (low.dtype, tl.upsample(low, scale_factor=2).dtype) == (tl.float16, tl.float32)
        with tl.autocast(policies={"upsample": "lower"}):
            assert tl.upsample(low, scale_factor=2).dtype == tl.float16


def test_the_switches_change_kernels_and_no_bit() -> None:
    x = tl.tensor(values(300, 300))

    def work() -> tl.Tensor:
        return (x.exp() + 1).tanh()

    bits = tl.fingerprint(work().sum(0))
    assert [kernel.ops for kernel in tl.profile(work)] == [["exp", "add", "tanh"]]
    for fused, eager, threads in ((False, False, 1), (True, True, 3)):
        tl.set_fusion(fused)
        tl.set_eager(eager)
        tl.set_thread_count(threads)
        assert len(tl.profile(work)) == 3 and tl.fingerprint(work().sum(0)) == bits


def test_the_eager_switch_puts_an_error_at_its_line() -> None:
    late = tl.gather(tl.ones(2), 0, tl.tensor([5]))
    with pytest.raises(RuntimeError, match="index"):
        late.item()
    tl.set_eager(True)
    with pytest.raises(RuntimeError, match="index"):
        tl.gather(tl.ones(2), 0, tl.tensor([5]))


def test_shared_memory_is_right_though_ops_are_lazy() -> None:
    array = X.copy()
    x = tl.from_dlpack(array.T[::2])
    assert np.shares_memory(np.from_dlpack(x), array)
    before = x + 1
    array[:] = 0
    close(before, X.T[::2] + 1)
    x += 2
    assert array[0, 0].tolist() == [2, 0, 2, 0, 2]

    y = tl.tensor(X) * 2
    pending, view = y + 1, np.from_dlpack(y[1])
    view[:] = 0
    close(pending, X * 2 + 1)
    close(y[1], np.zeros((4, 5)))
    y.fill_(3)
    assert (view == 3).all()


def test_shared_memory_lives_as_long_as_either_side_needs_it() -> None:
    array = X.copy()
    alive, x = weakref.ref(array), tl.from_dlpack(array)
    del array
    assert alive() is not None
    view = np.from_dlpack(x * 1)
    del x
    gc.collect()
    tl.zeros(X.shape).numpy()
    assert alive() is None and (view == X).all()


def test_memory_that_cannot_be_shared_is_copied() -> None:
    for array in (X[::-1], np.broadcast_to(Y, X.shape), np.arange(3, dtype=np.uint16), np.zeros((0, 2), np.float32)):
        x = tl.from_dlpack(array)
        close(x, array)
        assert np.from_dlpack(x.zero_()).shape == array.shape
    assert X.any() and Y.any()


def test_tensors_pickle_with_their_layout() -> None:
    x = tl.tensor(X, tl.bfloat16).permute(2, 0, 1).requires_grad_()
    for again in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert (tl.fingerprint(again), again.stride(), again.requires_grad) == (tl.fingerprint(x), x.stride(), True)
