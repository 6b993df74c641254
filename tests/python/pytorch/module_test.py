"""A PyTorch module as the trainer's model, and PyTorch's functions on tapeline's tensors."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from helpers import WITHOUT_MODEL, cases, close, command, per_step, project, scene, script, values
from networks import SmallUNet, reversed_gradient
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tapeline as tl
from tapeline.torch import Module, UnsupportedError, translated

CONFIG = WITHOUT_MODEL | {"data": {"normalize": "zscore"}}


@pytest.fixture(autouse=True)
def fresh_torch() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)


def weights_of(folder: Any) -> dict[str, Tensor]:
    return {
        name: torch.from_dlpack(each) for name, each in tl.load_safetensors(Path(folder, "model.safetensors")).items()
    }


@pytest.mark.parametrize(
    "settings", [{}, {"precision.dtype": "bfloat16", "train.ema_decay": 0.5, "train.micro_batch_size": 1}]
)
def test_a_run_resumes_and_verifies(settings: dict[str, Any]) -> None:
    train = partial(tl.train, CONFIG, overrides=settings, model=partial(SmallUNet, dropout=0.2), cases=cases())
    whole = train(out="whole")
    torch.manual_seed(1)
    train(out="parts", stop_after=2)
    assert per_step(train(out="parts", resume=True)) == per_step(whole)
    assert tl.verify(whole, model=partial(SmallUNet, dropout=0.2), cases=cases())
    assert per_step(train(out="other", overrides=settings | {"seed": 1})) != per_step(whole)


def test_pytorch_loads_the_weights_and_predicts_the_same() -> None:
    trained = tl.train(CONFIG, out="run", overrides={"train.steps": 30}, model=SmallUNet, cases=cases())
    back = SmallUNet().eval()
    back.load_state_dict(weights_of(trained))
    assert back.state_dict()["stem.1.num_batches_tracked"] == 30
    predictor, (image, mask) = tl.Predictor(trained.folder / "model.safetensors", model=SmallUNet), scene(9)
    theirs = back(torch.tensor((image - image.mean()) / image.std()).float()[None, None])[0].argmax(0)
    assert np.array_equal(predictor.predict(image).result, theirs)
    # The module itself takes only multiples of 4.
    assert (predictor.predict(image[:29, :30]).result == mask[:29, :30]).mean() > 0.95


def test_a_plugin_names_it_for_folds_and_export() -> None:
    folder = project(Path("project"), plugins=["mine.py"], model={"type": "small", "dropout": 0.1})
    (folder / "mine.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "import tapeline as tl\n"
        "def make(in_channels, out_channels, dropout):\n"
        "    from networks import SmallUNet\n"
        "    return SmallUNet(in_channels, out_channels, dropout)\n"
        "tl.register_model('small', make)\n"
    )
    command("train", folder, "--folds", 2, "--out", "study")
    assert tl.verify("study")
    tl.export("study", "model.onnx")
    assert b"BatchNormalization" in Path("model.onnx").read_bytes()


def test_freezing_keeps_weights_and_statistics() -> None:
    train = partial(tl.train, CONFIG, model=SmallUNet, cases=cases())
    frozen = {"optimizer.groups": [{"match": "stem.*", "frozen": True}]}
    first, last = (weights_of(train(overrides=frozen | {"train.steps": steps})) for steps in (1, 3))
    kept = {name for name in first if torch.equal(first[name], last[name])}
    assert kept == {name for name in first if name.startswith("stem.")}


def test_initial_weights_do_not_depend_on_the_instruction_set(monkeypatch: pytest.MonkeyPatch) -> None:
    code = f"""
        sys.path.append({str(Path(__file__).parent)!r})
        import helpers, networks
        run = tl.train(helpers.WITHOUT_MODEL, model=networks.SmallUNet, cases=helpers.cases(), progress=False)
        print(run.fingerprint)
    """
    here = tl.train(WITHOUT_MODEL, model=SmallUNet, cases=cases()).fingerprint
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert script(code).stdout.strip() == here


def test_a_loss_may_be_written_for_either_library() -> None:
    def mixed(model: Any, batch: Any, _: int) -> Any:
        return F.mse_loss(model(batch["x"]), batch["x"]) + tl.square(batch["x"]).mean()

    @translated
    def in_pytorch(model: Any, batch: dict[str, Tensor], _: int) -> Tensor:
        guess = model(batch["x"])
        assert isinstance(guess, Tensor) and guess.dtype == torch.float32
        return nn.MSELoss()(guess, batch["x"]) + batch["x"].pow(2).mean()

    items = [{"x": values(1, 8, 8, seed=seed)} for seed in range(4)]
    config = WITHOUT_MODEL | {"precision": {"dtype": "bfloat16"}}
    runs = [
        tl.train(config, out=loss.__name__, model=partial(SmallUNet, 1, 1), dataset=items, loss=loss)
        for loss in (mixed, in_pytorch)
    ]
    assert per_step(runs[0]) == per_step(runs[1])


class Habits(nn.Module):
    """Does what only a module that is called in each step can."""

    average: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.norm = nn.BatchNorm1d(4, momentum=None)
        self.gains = [gain := nn.Parameter(torch.ones(4))]
        self.gain = gain
        self.register_buffer("average", torch.zeros(4))
        self.table = torch.arange(4.0)
        self.calls = 0

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        self.calls += 1
        self.gain.data.clamp_(max=0.9)
        y = checkpoint(self.layer, x, use_reentrant=False) * self.gains[0] + self.table
        self.average = 0.5 * self.average + y.detach().mean(0)
        y.register_hook(lambda gradient: gradient * 2)
        same, product = reversed_gradient(self.norm(y), self.calls, y.detach())
        return {"sum": (same * same + product + self.average)[x > 0].sum() * (2 if x.sum() > 0 else 3)}


def test_a_module_keeps_its_habits() -> None:
    theirs = Habits().double()
    twin = copy.deepcopy(theirs)
    for each in (theirs, twin):
        each.gain.register_hook(torch.neg)
    ours = Module(twin)
    for x in torch.randn(3, 5, 4, dtype=torch.float64):
        found, expected = ours(tl.tensor(x.numpy()))["sum"], theirs(x)["sum"]
        close(found, expected.detach().numpy())
        found.backward()
        expected.backward()
    for name, parameter in theirs.named_parameters():
        close(dict(ours.named_parameters())[name].grad, np.asarray(parameter.grad))
    torch.testing.assert_close(ours.to_torch().state_dict(), theirs.state_dict())


def test_weights_can_be_swapped_and_parts_called() -> None:
    class Swapping(nn.Linear):
        def swapped(self, x: Tensor) -> Tensor:
            old = self.weight.data
            self.weight.data = old * 3
            result = x @ self.weight
            self.weight.data = old
            return result

    model = Module(Swapping(2, 2))
    start = model.weight.numpy()
    result = model.swapped(tl.ones(1, 2))
    result.sum().backward()
    close(result, 3 * start.sum(0, keepdims=True))
    close(model.weight, start)
    close(model.weight.grad, np.ones((2, 2)))


def test_a_registered_op_keeps_its_gradient_inside_a_module() -> None:
    softsign = tl.register_op(
        "module_softsign", expression=lambda x: x / (1 + abs(x)), derivative=lambda x, g: g / (1 + abs(x)) ** 2
    )

    class Activated(nn.Linear):
        def forward(self, x: Tensor, activation: Any) -> Tensor:
            return activation(super().forward(x).T).exp()

    theirs, x = Activated(3, 2), values(4, 3)
    ours = Module(copy.deepcopy(theirs))
    ours(tl.tensor(x), softsign).sum().backward()
    theirs(torch.from_numpy(x), F.softsign).sum().backward()
    close(ours.weight.grad, np.asarray(theirs.weight.grad))
    for cut in tl.tensor, np.asarray, Tensor.numpy:
        with pytest.raises(RuntimeError, match="would lose its gradient"):
            ours(tl.tensor(x), cut)
    with pytest.raises(TypeError, match="takes no `out`"):
        ours(tl.tensor(x), lambda y: softsign(y, out=y))
    with pytest.raises(TypeError, match="tl.exp"):
        tl.register_op("module_exp", expression=lambda x: torch.exp(x))


def test_a_parameter_outside_the_model_is_pointed_out() -> None:
    with pytest.warns(tl.TapelineWarning, match="will not learn"):
        translated(nn.Linear(2, 2))(tl.ones(1, 2))


def test_translated_code_has_second_derivatives() -> None:
    def penalty(x: Tensor, weight: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x @ weight).tanh().sum(), x, create_graph=True)[0].square().sum()

    ours, theirs = tl.tensor(values(3, 3), requires_grad=True), torch.tensor(values(3, 3), requires_grad=True)
    translated(penalty)(tl.tensor(values(2, 3)), ours).backward()
    close(ours.grad, torch.autograd.grad(penalty(torch.tensor(values(2, 3)), theirs), theirs)[0].numpy())


def test_a_dry_run_leaves_nothing_in_the_module() -> None:
    class Caching(nn.Conv2d):
        ramp: Tensor | None = None

        def forward(self, x: Tensor) -> Tensor:
            if self.ramp is None:
                self.ramp = torch.linspace(0, 1, x.shape[-1]).exp()
            return super().forward(x + self.ramp)

    model = Module(Caching(1, 2, 3, (2, 3), 1), in_channels=1)
    assert model.axis_strides(2) == [2, 3]
    assert np.isfinite(model(tl.ones(1, 1, 4, 6)).numpy()).all()


def test_what_would_lose_a_gradient_is_refused() -> None:
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        translated(lambda x: checkpoint(torch.sin, x, use_reentrant=True))(tl.ones(2, requires_grad=True))


def test_tapeline_alone_does_not_import_pytorch() -> None:
    script("import helpers; tl.train(helpers.CONFIG, cases=helpers.cases()); assert 'torch' not in sys.modules")
