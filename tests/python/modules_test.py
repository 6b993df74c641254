"""Modules, layers, optimizers and the scaler."""

import copy
import pickle
from typing import Any

import numpy as np
import pytest
from helpers import close, values

import tapeline as tl


class Net(tl.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = tl.Sequential(tl.Conv2d(1, 4, 3, padding="same", bias=False), tl.BatchNorm2d(4), tl.ReLU())
        self.heads = tl.ModuleList([tl.Conv(4, 2, (1, 1))])
        self.gain = tl.Parameter(tl.ones(()))
        self.register_buffer("calls", tl.zeros(()))

    def forward(self, x: tl.Tensor) -> Any:
        return self.gain * self.heads[0](self.body(x))


IMAGES = values(2, 1, 8, 8)


def loss_of(model: tl.Module) -> tl.Tensor:
    return tl.cross_entropy(model(tl.tensor(IMAGES)), tl.tensor(IMAGES[:, 0] > 0).long())


def test_a_subclass_has_pytorchs_names() -> None:
    net = Net()
    names = "gain calls body.0.weight body.1.weight body.1.bias body.1.running_mean body.1.running_var heads.0.weight"
    assert list(net.state_dict()) == [*names.split(), "heads.0.bias"] and len(net.parameters()) == 6
    net.again = net.heads[0]
    assert len(net.parameters()) == 6 and "again.weight" in net.state_dict()
    with pytest.raises(TypeError, match="parameter"):
        net.gain = net.gain * 2  # type: ignore[assignment]


@pytest.mark.parametrize("make", [Net, lambda: tl.UNet(channels=[4, 8], strides=[(1, 2)], activation="gelu")])
def test_state_moves_between_modules(make: Any) -> None:
    first, second = make().eval(), make().eval()
    assert loss_of(first).item() != loss_of(second).item()
    tl.save_safetensors("weights.safetensors", first.state_dict())
    second.load_state_dict({name: value.numpy() for name, value in tl.load_safetensors("weights.safetensors").items()})
    for other in (second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert loss_of(other).item() == loss_of(first).item() and len(other.parameters()) == len(first.parameters())
    with pytest.raises(ValueError, match="extra is not in the model"):
        second.load_state_dict(first.state_dict() | {"extra": tl.ones(1)})
    assert second.to(tl.float64)(tl.tensor(IMAGES).double()).shape == (2, 2, 8, 8)
    assert {value.dtype for value in second.state_dict().values()} == {tl.float64}


@pytest.mark.parametrize("make", [Net, lambda: tl.UNet(channels=[4, 8])])
def test_statistics_move_only_in_training_and_unfrozen(make: Any) -> None:
    def moves(model: tl.Module) -> bool:
        before = tl.fingerprint(*model.state_dict().values())
        loss_of(model)
        return before != tl.fingerprint(*model.state_dict().values())

    model = make()
    assert moves(model) and not moves(model.eval()) and moves(model.train())
    model.freeze()
    assert not moves(model) and not loss_of(model).requires_grad
    model.unfreeze()
    assert moves(model)


def test_a_built_in_models_parts_give_their_tensors_and_refuse_changes() -> None:
    model = tl.UNet(channels=[4, 8])
    assert model.head.weight is dict(model.named_parameters())["head.weight"]
    for change in (lambda: setattr(model, "head", tl.Identity()), model.encoder[0].eval):
        with pytest.raises(RuntimeError, match="part of a built-in model"):
            change()


def test_each_layer_gives_its_shape() -> None:
    layers = [
        tl.ConvTranspose2d(1, 4, 2, 2),
        tl.GroupNorm(2, 4),
        tl.LeakyReLU(0.1),
        tl.MaxPool2d(2),
        tl.InstanceNorm(4),
    ]
    more = [tl.Upsample(scale_factor=2, mode="bilinear"), tl.AvgPool(4), tl.Dropout(), tl.LayerNorm(4), tl.Linear(4, 3)]
    model = tl.Sequential(*layers, *more, tl.GELU(), tl.SiLU(), tl.Tanh(), tl.Sigmoid(), tl.Identity())
    result = model(tl.tensor(IMAGES))
    result.sum().backward()
    assert result.shape == (2, 4, 4, 3) and all(each.grad is not None for each in model.parameters())
    assert list(tl.ModuleDict({"a": model[:1]}).state_dict()) == ["a.0.weight", "a.0.bias"]


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_name_with_a_number_takes_only_so_many_dimensions(dims: int) -> None:
    def named(name: str) -> Any:
        return getattr(tl, f"{name}{dims}d")

    calls = [named(name)(2) for name in ("MaxPool", "AvgPool", "BatchNorm", "InstanceNorm")]
    calls += [named(name)(2, 2, 1) for name in ("Conv", "ConvTranspose")]
    calls += [lambda x: named("max_pool")(x, 2), lambda x: named("avg_pool")(x, 2)]
    calls += [tl.Upsample(4, mode=mode) for mode in {1: [], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[dims]]
    for call in calls:
        assert call(tl.ones([2] * (dims + 2))).ndim == dims + 2
        with pytest.raises(RuntimeError, match="takes .N, C, "):
            call(tl.ones([2] * (dims + 3)))
        if isinstance(call, tl.BatchNorm1d):
            assert call(tl.ones(3, 2)).shape == (3, 2)
        else:
            with pytest.raises(RuntimeError, match="a batch of one"):
                call(tl.ones([2] * (dims + 1)))


def test_optimizers_follow_their_formulas_and_groups() -> None:
    a, b = tl.Parameter([1.0]), tl.Parameter([1.0])
    groups: list[dict[str, Any]] = [{"params": [a]}, {"params": [b], "lr": 0.2}]
    sgd = tl.SGD(groups, lr=0.1, momentum=0.5)
    for _ in range(2):
        sgd.zero_grad()
        (a + b).backward()
        sgd.step()
    close(tl.cat([a, b]), [0.75, 0.5])
    close(tl.clip_grad_norm([a, b], 0.5), np.sqrt(2))
    tl.AdamW([a], lr=0.1, weight_decay=1).step()
    close(a, [0.75 * 0.9 - 0.1])
    assert [tl.Schedule("poly", 1, 4, 2, options={"power": 1}).at(step) for step in (1, 2, 3, 4)] == [0.5, 1, 1, 0.5]


def test_a_loop_in_float16_learns_and_resumes_from_its_state() -> None:
    def make() -> list[Any]:
        model = Net()
        return [model, tl.Adam(model.parameters(), lr=0.05), tl.GradScaler(init_scale=2**24), tl.Ema(model, 0.5)]

    def step(model: Net, optimizer: tl.Adam, scaler: tl.GradScaler, ema: tl.Ema) -> tuple[bool, float]:
        optimizer.zero_grad()
        with tl.autocast("cpu", dtype=tl.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        stepped = scaler.step(optimizer)
        ema.update()
        return stepped, loss.item()

    first, second = make(), make()
    history = [step(*first) for _ in range(25)]
    assert not history[0][0] and history[-1][1] < history[0][1] / 2 and first[2].get_scale() < 2**24
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(source.state_dict())
    assert [step(*first), step(*first)] == [step(*second), step(*second)]
    assert tl.fingerprint(*first[3].state_dict().values()) == tl.fingerprint(*second[3].state_dict().values())


def test_groups_have_their_rates_where_the_default_is_0() -> None:
    a, b, c = (tl.ones(1, requires_grad=True) for _ in range(3))
    groups: Any = [{"params": [a], "lr": 0.5}, {"params": [b], "lr": 0.25}, {"params": [c]}]
    optimizer = tl.SGD(groups, lr=0)
    (a + b + c).backward()
    optimizer.step()
    assert (a.item(), b.item(), c.item()) == (0.5, 0.75, 1)
