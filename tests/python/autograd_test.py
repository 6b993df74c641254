"""grad, hooks and checkpoints, and the ops whose Python form differs from their record's."""

import gc
import random
import weakref
from typing import Any

import numpy as np
import pytest

import tapeline as tl


def grad_of(x: Any) -> Any:
    return x.grad


def test_a_gradient_has_a_gradient() -> None:
    x, unused = tl.tensor([2.0], requires_grad=True), tl.ones(1).requires_grad_()
    slope, nothing = tl.grad(x**3, [x, unused], create_graph=True, allow_unused=True)
    slope.backward(retain_graph=True)
    tl.backward([slope, slope], [None, tl.tensor([2.0])])
    assert (slope.item(), nothing, grad_of(x).item()) == (12, None, 48)


def test_hooks_replace_gradients_and_pass_their_errors_on() -> None:
    x = tl.ones(1).requires_grad_()
    y = x * 2
    y.retain_grad()
    handle = y.register_hook(lambda gradient: gradient * 5)
    y.backward(retain_graph=True)
    assert (grad_of(y).item(), grad_of(x).item()) == (5, 10)
    handle.remove()
    y.register_hook(lambda gradient: {"a": gradient}["b"])
    with pytest.raises(KeyError):
        y.backward()


def test_a_hook_that_refers_to_its_tensor_is_freed_by_backward() -> None:
    y = tl.ones(1).requires_grad_() * 2
    y.register_hook(y.mul)
    y.backward()
    watched = weakref.ref(y)
    del y
    gc.collect()
    assert watched() is None


def test_a_checkpoint_changes_no_bit() -> None:
    def bits(wrap: Any) -> str:
        tl.manual_seed(0)
        random.seed(0)
        layer, norm = tl.Conv2d(2, 2, 3, padding=1), tl.BatchNorm(2)

        def block(gain: float, x: tl.Tensor, *, p: float) -> dict[str, tl.Tensor]:
            with tl.no_grad():
                shift = x.mean()
            return {"y": tl.dropout(norm(layer(x)), p) * (gain * random.random()) + shift}

        loss = wrap(block, 2.0, tl.randn(2, 2, 5, 5), p=0.5)["y"].square().sum()
        with tl.no_grad():
            loss.backward()
        assert tl.grad_enabled()
        return tl.fingerprint(grad_of(layer.weight), norm.running_mean, tl.tensor(random.random()))

    assert bits(tl.checkpoint) == bits(lambda function, *args, **kwargs: function(*args, **kwargs))


def test_with_gradient() -> None:
    x = tl.ones(2).requires_grad_()
    (y,) = tl.with_gradient(tl.zeros(2), [x], lambda gradients: [gradients[0] * 3])
    assert tl.grad(y.sum(), x)[0].tolist() == [3, 3]


def test_ops_take_their_arguments_as_in_pytorch() -> None:
    x = tl.tensor([[3.0, 1, 2, 5]])
    values, indices = tl.max_pool2d(x.reshape(1, 1, 2, 2), 2, return_indices=True)
    assert x.sort(descending=True).indices.tolist() == [[3, 0, 2, 1]]
    assert x.topk(2, largest=False).values.tolist() == [[1, 2]]
    assert x.roll(1, 1).tolist() == [[5, 3, 1, 2]]
    assert [part.shape[1] for part in tl.split(x, 3, 1) + tl.chunk(x, 2, 1)] == [3, 1, 2, 2]
    assert tl.einsum("ij,ij", x, x).item() == 39
    assert x.scatter(1, tl.tensor([[1]]), tl.tensor([[9.0]])).tolist() == [[3, 9, 2, 5]]
    assert x.index_put([x > 2], tl.zeros(1)).tolist() == [[0, 1, 2, 0]]
    assert tl.max_unpool2d(values, indices, 2).flatten().tolist() == [0, 0, 0, 5]
    assert np.allclose(tl.elu(-x, 2).numpy(), 2 * np.expm1(-x.numpy()))
    image = x.reshape(1, 1, 2, 2)
    grid = tl.affine_grid(tl.tensor(np.array([[[-1, 0, 0], [0, 1, 0]]], np.float32)), image.shape)
    assert tl.grid_sample(image, grid, "nearest").flatten().tolist() == [1, 3, 5, 2]


def test_pytorchs_arguments_are_not_read_as_others() -> None:
    x, channel = tl.ones(1, 2, 3), tl.ones(2)
    calls: list[Any] = [
        (tl.instance_norm, x, channel, channel),
        (tl.instance_norm, x, None, None, channel),
        (tl.binary_cross_entropy_with_logits, x, x, x),
        (tl.mse_loss, x, x, False),
        (tl.l1_loss, x, x, False),
        (tl.cross_entropy, x, x.argmax(1), None, False),
        (tl.add, x, 2, x),
        (tl.std, x, False),
    ]
    for function, *arguments in calls:
        with pytest.raises(TypeError):
            function(*arguments)
    assert tl.instance_norm(x, bias=channel).tolist() == tl.instance_norm(x, None, channel, 1e-5).tolist() == x.tolist()


def test_the_deviation_of_equal_values_has_no_gradient() -> None:
    x = tl.tensor([[1.0, 1, 1], [0.0, 1, 2]], requires_grad=True)
    assert tl.grad(x.std(1).sum(), x)[0].tolist() == [[0, 0, 0], [-0.5, 0, 0.5]]
    assert x.half().std().dtype is tl.float16
