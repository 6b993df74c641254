"""Ops that are written in Python, and `check_op` on each kind."""

from typing import Any

import numpy as np
import pytest
from helpers import Array, close, values

import tapeline as tl


def test_a_formula_is_traced_once_and_fuses() -> None:
    calls = []

    def squareplus(x: tl.Tensor, bend: float) -> tl.Tensor:
        calls.append(x)
        return (x + tl.sqrt(x**2 + bend)) / 2

    op = tl.register_op(
        "squareplus",
        expression=squareplus,
        derivative=lambda x, g, bend: g * tl.fma(x, tl.rsqrt(x * x + bend), 1) / 2,
        options={"bend": 4},
    )
    assert tl.check_op(op, lambda x: (x + np.sqrt(x**2 + 4)) / 2) == []
    x = tl.tensor([0.0])
    close(op(x, bend=16), [2])
    assert [kernel.ops for kernel in tl.profile(lambda: op(x * 2) + 1)] == [["mul", "squareplus", "add"]]
    assert len(calls) == 1


def test_a_formula_takes_several_inputs_and_any_pointwise_op() -> None:
    op = tl.register_op(
        "gate",
        expression=lambda a, b: tl.where((a > 0) & ~(a > 9), a, 0) * b.sigmoid(),
        derivative=lambda a, b, g: (g * (a > 0) * tl.sigmoid(b), g * a.clamp(0) * b.sigmoid() * (1 - b.sigmoid())),
    )
    assert tl.check_op(op, lambda a, b: a.clip(0) / (1 + np.exp(-b))) == []


@pytest.mark.parametrize("device", [name for name in ("cuda", "xla") if tl.is_available(name)])
def test_a_formula_runs_on_other_devices(device: str) -> None:
    op = tl.register_op(f"bent_on_{device}", expression=lambda x: x * abs(x), derivative=lambda x, g: 2 * g * abs(x))
    model = tl.Sequential(tl.Linear(3, 2), tl.OpLayer(op))
    right = model(tl.ones(3)).numpy()
    result = model.to(device)(tl.ones(3, device=device))
    assert result.device == f"{device}:0"
    close(result, right)
    with pytest.raises(BufferError, match="CPU"):
        np.from_dlpack(result)


def test_check_op_finds_wrong_values_and_gradients() -> None:
    op = tl.register_op("miscubed", expression=lambda x: x**3, derivative=lambda x, g: 2 * g * x**2)
    assert "gradient" in tl.check_op(op, lambda x: x**3, dtypes=[tl.float64])[0]
    assert tl.check_op(op, lambda x: x**2, differentiable=False)
    x = tl.tensor(values(3), requires_grad=True)
    assert tl.gradcheck(op, [x]) and not tl.gradcheck(tl.tanh, [x]) and not tl.check_op(tl.exp, np.exp)
    with pytest.raises(RuntimeError, match="shape changes"):
        tl.gradcheck(lambda x: x[x > 0], [tl.zeros(3, requires_grad=True)])
    with pytest.raises(ZeroDivisionError):
        tl.check_op(op, lambda x: x + 1 // 0)


@pytest.mark.parametrize("formula", [lambda x: x if x > 0 else 0, lambda x: x.sum(), lambda x: x + tl.ones(1), np.exp])
def test_what_is_no_formula_is_refused(formula: Any) -> None:
    with pytest.raises(TypeError, match="formula"):
        tl.register_op("refused", expression=formula, arity=1)


def test_a_composition_has_its_own_gradient() -> None:
    def length(x: tl.Tensor, eps: float) -> tuple[tl.Tensor, tl.Tensor]:
        result = tl.sqrt(tl.square(x.double()).sum() + eps)
        return result.to(x.dtype), x / result

    op = tl.register_op(
        "length", composition=length, gradient=lambda call: call.gradient * call.outputs[1], options={"eps": 1e-3}
    )
    assert tl.check_op(op, lambda x: np.sqrt((x**2).sum() + 1e-3), dtypes=[tl.float64, tl.float32]) == []
    passes = tl.register_op("rounded", composition=lambda x: tl.floor(x + 0.5), gradient=lambda call: call.gradient)
    x = tl.tensor([0.7], requires_grad=True)
    (3 * passes(x)).backward()
    close(x.grad, [3])


def test_a_numpy_kernel_runs_in_the_graph() -> None:
    op: tl.Op = tl.register_op(
        "running_sum",
        kernel=lambda x: np.cumsum(x, -1, np.float64),
        gradient=lambda call: op(call.gradient.flip(-1)).flip(-1),
        deterministic=True,
    )
    assert tl.check_op(op, lambda x: np.cumsum(x, -1)) == []


def test_a_kernel_has_options_a_shape_rule_and_several_results() -> None:
    op = tl.register_op(
        "largest",
        kernel=lambda x, count: (np.sort(x)[-count:], np.argsort(x)[-count:]),
        shape_rule=lambda x, count: [tl.TensorSpec([count], x.dtype), tl.TensorSpec([count], tl.int64)],
        options={"count": 1},
    )
    with pytest.raises(ValueError, match="deterministic"):
        op(tl.ones(3))
    tl.set_deterministic(False)
    assert [each.tolist() for each in op.call(tl.tensor([3.0, 1, 2]), count=2)] == [[2, 3], [2, 0]]
    with pytest.raises(ValueError, match="shape rule"):
        op(tl.ones(3), count=5).numpy()


def test_a_kernels_exception_arrives_as_it_is_and_the_engine_goes_on() -> None:
    mistake = KeyError("mine")

    def kernel(x: Array) -> Array:
        raise mistake

    tl.set_thread_count(2)
    op = tl.register_op("failing", kernel=kernel, deterministic=True)
    bad, good = [op(tl.ones(100_000)) for _ in range(3)], tl.ones(2) + 1
    with pytest.raises(KeyError) as caught:
        tl.evaluate()
    assert caught.value is mistake and good.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="mine"):
        bad[1].numpy()

    nested = tl.register_op("nested", kernel=lambda x: tl.tensor(x).numpy(), deterministic=True)
    with pytest.raises(RuntimeError, match="a kernel may not"):
        tl.stack([nested(tl.ones(100_000)) for _ in range(3)]).numpy()


def test_a_cell_that_registers_can_run_again() -> None:
    for gain in 2, 3:
        formula = tl.register_op("rerun_formula", expression=lambda x: x * 2, derivative=lambda x, g: g * 2)
        kernel = tl.register_op("rerun_kernel", kernel=np.float32(gain).__mul__, arity=1, deterministic=True)
        tl.register_schedule("rerun", lambda done, total, share=1 / gain: share)
        assert kernel(formula(tl.ones(1))).item() == 2 * gain
        assert tl.Schedule("rerun", 6, 10).at(5) == 6 / gain
    with pytest.raises(tl.InputError, match="another name"):
        tl.register_op("rerun_formula", expression=lambda x: x * 3, derivative=lambda x, g: g * 3)
    with pytest.raises(tl.InputError, match="taken"):
        exec("tl.register_schedule('rerun', min)", {"tl": tl, "__name__": "another"})
