"""torch.compile(backend="tapeline") beside PyTorch's own kernels."""

import copy
import gc
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from networks import SmallUNet, reversed_gradient
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tapeline.torch import UnsupportedError
from tapeline.torch.program import Program
from tapeline.torch.replay import Replay, take_latest


@pytest.fixture(autouse=True)
def fresh_torch() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.compiler.reset()


def compiled(function: Any, **options: Any) -> Any:
    return torch.compile(function, backend="tapeline", **options)


def step(call: Callable[..., Any], *inputs: Any) -> list[Tensor]:
    """The results, after a backward pass from them."""
    results = call(*inputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    weighted = [(x * torch.arange(x.numel()).reshape(x.shape).cos()).sum() for x in results if x.requires_grad]
    torch.autograd.backward(weighted)
    return results


def state_of(model: nn.Module) -> list[Tensor | None]:
    return [*model.state_dict().values(), *(each.grad for each in model.parameters())]


def test_training_follows_pytorch_through_sizes_modes_and_accumulation() -> None:
    ours = SmallUNet().double()
    ours.down[1].weight.requires_grad_(False)
    theirs, call = copy.deepcopy(ours), compiled(ours)
    optimizers = [torch.optim.NAdam(each.parameters(), 0.01, eps=1e-3) for each in (ours, theirs)]
    for shape in [(2, 1, 8, 8), (2, 1, 8, 8), (3, 1, 12, 8), (2, 1, 4, 16), (2, 1, 8, 8)]:
        for x in torch.randn(2, *shape, dtype=torch.float64):
            assert_close(step(call, x), step(theirs, x))
        assert_close(state_of(ours), state_of(theirs))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours.eval()
    with torch.inference_mode():
        assert_close(call(x), theirs.eval()(x))
    assert_close(state_of(ours), state_of(theirs))


def test_large_powers_and_shifts_of_integers_are_exact() -> None:
    def powers(n: Tensor) -> list[Tensor]:
        return [3 ** n[:34], (n - 2) ** -n.flip(0), (-n[:10]) ** 15, 1 << n, (2**53 - 1) >> n]

    assert_close(compiled(powers)(torch.arange(54)), powers(torch.arange(54)), rtol=0, atol=0)


def test_pytorch_runs_no_kernel_of_the_model() -> None:
    # Dynamo makes tensors of NumPy's numbers, and reads them back.
    model, x = SmallUNet(), torch.randn(2, 1, 8, 8)
    call = compiled(lambda x: model(x)[:, :, : int(np.ceil(x.shape[2] / 3))])
    step(call, x)
    with torch.profiler.profile() as profile:
        step(call, x)
    names = " ".join(event.key for event in profile.key_averages())
    assert "TapelineGraph" in names
    assert not [word for word in ("conv", "norm", "pool", "upsample", "sigmoid") if word in names]


def test_bits_follow_the_seed_and_not_the_threads() -> None:
    start, x = SmallUNet(dropout=0.5), torch.randn(4, 1, 64, 64)
    model = copy.deepcopy(start)
    call = compiled(model)

    def run(threads: int, seed: int) -> list[Any]:
        model.load_state_dict(start.state_dict())
        model.zero_grad()
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        return copy.deepcopy([step(call, x)[0].detach(), step(call, x)[0].detach(), *state_of(model)])

    first = run(1, seed=1)
    assert_close(run(3, seed=1), first, rtol=0, atol=0)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(run(1, seed=2)[0], first[0])


def test_a_graph_without_chance_leaves_the_generator_alone() -> None:
    call, x = compiled(SmallUNet()), torch.randn(2, 1, 8, 8)
    before = torch.get_rng_state()
    step(call, x)
    assert torch.equal(torch.get_rng_state(), before)


def test_autocast_lowers_products_and_upsamples_in_float32() -> None:
    def function(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        low = F.conv2d(x, weight)
        with torch.autocast("cpu", enabled=False):
            exact = F.conv2d(x, weight)
        return (
            low,
            torch.einsum("nchw,nchv->nwv", x, x),
            F.interpolate(low, scale_factor=2),
            exact,
            F.mse_loss(low, exact),
        )

    inputs = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 3, 3, requires_grad=True)
    call = compiled(function)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            ours, theirs = call(*inputs), function(*inputs)
        assert [each.dtype for each in ours] == [torch.bfloat16] * 2 + [torch.float32] * 3
        assert_close(ours[:4], theirs[:4], check_dtype=False, rtol=0.01, atol=0.01)
    assert torch.autograd.grad(ours[2].sum(), inputs[1])[0].dtype == torch.float32


def writes_through_views(x: Tensor) -> Any:
    y = x * 2
    row, flat = y[1], y.view(-1)
    y[:, 1:3] += x[:, :2].exp()
    y.t()[0, ::2] = x[0, 0]
    y.diagonal().mul_(3)
    return (y + 0).unsqueeze_(0), row * 1, flat.sum()


def writes_to_a_copy(x: Tensor) -> Any:
    turned = x.t() * 2
    return turned.contiguous().relu_(), turned.t().contiguous().add_(1) * 1, turned * 1


def writes_off_the_tape(x: Tensor) -> Any:
    y, apart = x + 1, (x * 2).detach()
    with torch.no_grad():
        y[0].clamp_(min=1)
    apart[1] = x[0]
    apart[2] += x[1]
    return y * y, apart


def writes_to_its_input(x: Tensor) -> Any:
    x[0].sigmoid_()
    return x.sum()


def gives_views(x: Tensor) -> Any:
    y = x.sin()
    return y, y[1], x[:, 0], x.t().cos()


def breaks_the_graph(x: Tensor) -> Any:
    y = x.softmax(1)
    first = y * y
    torch._dynamo.graph_break()
    return first + x.relu_() if first.sum() > 0 else first


def has_its_own_gradient(x: Tensor) -> Any:
    same, product = reversed_gradient(x.sin(), 2.0, x.detach() + 1)
    return same * x, product


def is_checkpointed(x: Tensor) -> Any:
    return checkpoint(lambda y: (y.sin() @ y).tanh(), x * 2, use_reentrant=False) + x


def clamps_at_its_bounds(x: Tensor) -> Any:
    y = x + (x.round() - x).detach()
    return y.clamp(0, 1), y.clamp_min(0), y.clamp(max=torch.zeros_like(y))


def masks(x: Tensor) -> Any:
    y = x * 1
    y[y < 0] = 0
    return y, x[x > 0]


@pytest.mark.parametrize(
    "function",
    [
        writes_through_views,
        writes_to_a_copy,
        writes_off_the_tape,
        writes_to_its_input,
        gives_views,
        breaks_the_graph,
        has_its_own_gradient,
        is_checkpointed,
        clamps_at_its_bounds,
        masks,
    ],
)
def test_functions_agree_in_values_gradients_and_aliases(function: Callable[..., Any]) -> None:
    def observe(call: Callable[..., Any], start: Tensor) -> Any:
        leaf = start.clone().requires_grad_()
        tensors = [x := leaf * 1, *step(call, x)]
        memory = [each.untyped_storage().data_ptr() for each in tensors]
        return tensors, leaf.grad, [memory.index(each) for each in memory], [each.stride() for each in tensors]

    call = compiled(function)
    for start in torch.randn(3, 4, 4, dtype=torch.float64):
        assert_close(observe(call, start), observe(function, start))


def test_a_checkpoint_changes_no_bit_and_no_statistic() -> None:
    plain, x = SmallUNet(dropout=0.5), torch.randn(2, 1, 8, 8)
    saving = copy.deepcopy(plain)
    for call in compiled(plain), compiled(lambda x: checkpoint(saving, x, use_reentrant=False), fullgraph=True):
        torch.manual_seed(1)
        step(call, x)
        step(call, x)
    assert_close(state_of(saving), state_of(plain), rtol=0, atol=0)


def test_small_integers_wrap_around() -> None:
    def function(x: Tensor) -> tuple[Tensor, ...]:
        return (
            x.byte(),
            x.byte() - 3,
            x.short() * 200,
            -x.byte(),
            x & 6,
            x >> 1,
            x // 2,
            x % 3,
            torch.add(x / 2, x.byte(), alpha=2),
        )

    x = torch.tensor([-100, -1, 0, 2, 300])
    assert_close(compiled(function)(x), function(x))


def test_later_writes_change_no_gradient() -> None:
    weight, x = nn.Parameter(torch.randn(3, 3)), torch.randn(2, 3)
    (expected,) = torch.autograd.grad((x @ weight).softmax(1)[:, 0].sum(), weight)
    result = compiled(lambda x: (x @ weight).softmax(1))(x)
    x.zero_()
    result += 1
    assert_close(torch.autograd.grad(result[:, 0].sum(), weight, retain_graph=True)[0], expected)
    with torch.no_grad():
        weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_gradient_penalty_has_its_second_derivative() -> None:
    ours = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 3)).double()
    theirs, x = copy.deepcopy(ours), torch.randn(2, 1, 7, 7, dtype=torch.float64, requires_grad=True)
    for call in (compiled(ours), theirs):
        score = call(x).square().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()
    assert_close(state_of(ours), state_of(theirs))


@pytest.mark.parametrize("foreach", [False, True])
def test_a_whole_step_compiles_with_its_optimizer(foreach: bool) -> None:
    ours = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)), nn.BatchNorm1d(4)).double()
    theirs, x = copy.deepcopy(ours), torch.randn(5, 3, dtype=torch.float64)
    for model in (ours, theirs):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3, foreach=foreach)
        forward, update = (compiled(each, disable=model is theirs) for each in (model, optimizer.step))
        for _ in range(3):
            optimizer.zero_grad()
            step(forward, x)
            update()
    assert_close(state_of(ours), state_of(theirs), rtol=1e-4, atol=1e-5)


def test_numbers_that_change_are_followed() -> None:
    call, x = compiled(lambda x, slope, count: F.leaky_relu(x[:count], slope) * slope, dynamic=True), torch.randn(6)
    for slope, count in [(0.1, 2), (0.2, 3), (0.3, 3), (0.1, 2)]:
        assert_close(call(x, slope, count), F.leaky_relu(x[:count], slope) * slope)


@pytest.mark.parametrize(
    ("function", "x", "named"),
    [
        (torch.linalg.inv, torch.eye(2), "aten::linalg_inv"),
        (torch.lgamma, torch.ones(2), "aten::lgamma"),
        (torch.neg, torch.ones(2, dtype=torch.int8), "int8"),
        (torch.neg, torch.ones(2, device="meta"), "'meta'"),
    ],
)
def test_what_is_missing_is_named(function: Callable[..., Any], x: Tensor, named: str) -> None:
    with pytest.raises(UnsupportedError, match=named):
        compiled(lambda x: function(x))(x)


def test_a_write_to_inputs_that_overlap_is_refused() -> None:
    call, x = compiled(lambda a, b: a.add_(1) + b), torch.zeros(4)
    assert call(x[:2], x[2:]).tolist() == [1, 1]
    with pytest.raises(UnsupportedError, match="shares memory"):
        call(x[:2], x[1:3])


def penalised(call: Callable[..., Any], x: Tensor) -> list[Tensor]:
    (slope,) = torch.autograd.grad(call(x.requires_grad_()).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [slope]


def walked_twice(call: Callable[..., Any], x: Tensor) -> list[Tensor]:
    y = call(x)
    y.square().sum().backward(retain_graph=True)
    y.sum().backward()  # Its gradient has another layout.
    return [y]


def overlapping(call: Callable[..., Any], x: Tensor) -> list[Tensor]:
    return step(lambda x: call(x) * call(x + 1), x)


@pytest.mark.parametrize("unusual", [step, penalised, walked_twice, overlapping, lambda call, x: [call(x).detach()]])
def test_replayed_passes_give_what_recorded_ones_do(unusual: Callable[..., Any], monkeypatch: Any) -> None:
    start, recordings = SmallUNet(dropout=0.5), []
    record = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *args: recordings.append(1) or record(*args))

    def train() -> list[Any]:
        torch.manual_seed(1)
        recordings.clear()
        model = copy.deepcopy(start)
        call, optimizer = compiled(model), torch.optim.SGD(model.parameters(), 1e-3)
        kept: list[Any] = []
        for work in [step] * 4 + [unusual] + [step] * 2:
            optimizer.zero_grad()
            kept += [each.detach() for each in work(call, torch.randn(2, 1, 8, 8, requires_grad=True))]
            kept += [each.grad for each in model.parameters()]
            optimizer.step()
        return kept + state_of(model)

    replayed, few = train(), len(recordings)
    monkeypatch.setattr(Replay, "is_ready", lambda _: False)
    assert_close(replayed, train(), rtol=0, atol=0)
    assert few < len(recordings) - 2


def test_a_replay_ends_with_its_model() -> None:
    model = SmallUNet()
    for _ in range(3):
        step(compiled(model), torch.randn(2, 1, 8, 8))
    del model
    gc.collect()
    assert take_latest() is None
