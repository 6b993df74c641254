"""The trainer from Python: on files, on arrays, and with the user's own model, data, loss and plugins."""

import functools
import os
import random
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from helpers import CONFIG, ROOT, WITHOUT_MODEL, Array, cases, command, per_step, project, run, scene
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tapeline as tl

sys.path.append(str(ROOT / "tests/bench"))
from python_unet import UNet  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::tapeline.TapelineWarning")


def repeats(config: Any, **objects: Any) -> tl.TrainResult:
    """Trains, and expects the same bits from a resume on more threads, and from `verify`."""
    whole = tl.train(config, "whole", **objects)
    assert tl.train(config, "parts", stop_after=2, **objects).status == "stopped"
    tl.set_thread_count(3)
    assert per_step(tl.train(config, "parts", resume=True, **objects)) == per_step(whole)
    assert tl.verify(whole, **objects) == tl.Verification("", whole.step, None)
    return whole


def test_a_path_a_dict_and_arrays_have_the_commands_fingerprints() -> None:
    run(os.environ["TAPELINE_COMMAND"], "train", project(Path("data")), "--out", "command")
    right = per_step(Path("command"))
    on_files = CONFIG | {"data": {"train": {"images": Path("data/images"), "targets": "data/masks"}, "patch": "auto"}}
    for config in ("data", "data/config.yaml", on_files, tl.load_config("data")):
        assert per_step(tl.train(config)) == right
    result = repeats(CONFIG, cases=cases())
    assert per_step(result) == right and (result.status, result.fingerprint) == ("finished", right[-1])
    assert result.best is not None and result.best.score == result.metrics()[-1]["val"]["dice"]
    assert tl.diff("whole", "parts")["identical"]


def test_a_unet_in_python_has_the_built_in_ones_bits() -> None:
    settings = {"train.micro_batch_size": 1, "precision.dtype": "bfloat16"}
    right = tl.train(CONFIG, cases=cases(), overrides=settings)
    assert per_step(tl.train(CONFIG, cases=cases(), overrides=settings, model=UNet)) == per_step(right)
    tl.set_eager(True)
    assert per_step(tl.train(CONFIG, cases=cases(), overrides=settings, model=UNet)) == per_step(right)
    tl.set_eager(False)
    repeats(CONFIG, cases=cases(), val_cases={"other": scene(9)}, model=UNet)


def test_the_trainers_freezing_keeps_a_python_norms_statistics() -> None:
    groups = {"optimizer.groups": [{"match": "encoder.*", "frozen": True}]}
    weights = tl.load_safetensors(
        tl.train(CONFIG, cases=cases(), model=UNet, overrides=groups).folder / "model.safetensors"
    )
    assert not weights["encoder.0.norm1.running_mean"].any() and weights["decoder.0.norm1.running_mean"].any()


class Noisy:
    """A data set that draws from each generator that users reach for."""

    def __len__(self) -> int:
        return 7

    def __getitem__(self, index: int) -> dict[str, Any]:
        noise = np.random.normal(size=(1, 8, 8)) * random.random() + tl.rand(1).item()
        return {"clean": scene(index, (8, 8))[0][None] / 255 + noise / 10, "index": index}


class Denoiser(tl.Module):
    def __init__(self) -> None:
        self.body = tl.Sequential(tl.Conv2d(1, 4, 3, padding=1), tl.BatchNorm(4), tl.Dropout(0.1), tl.Conv2d(4, 1, 1))
        self.shift = tl.Parameter(np.random.rand(1).astype(np.float32))

    def forward(self, x: tl.Tensor, level: tl.Tensor) -> Any:
        assert (tl.autocast_dtype() == tl.float16) == self.training
        return self.body(x * level + self.shift)


def denoising(model: Any, batch: dict[str, tl.Tensor], step: int) -> dict[str, tl.Tensor]:
    noise = tl.randn_like(batch["clean"])
    guess = model(batch["clean"] + noise, tl.rand(1) + np.random.rand())
    assert guess.dtype == tl.float32 and batch["index"].dtype == tl.int64 and tl.autocast_dtype() is None
    return {"noise": tl.square(guess - noise).mean(), "ramp": 0 * guess.mean() + step}


OWN = WITHOUT_MODEL | {"precision": {"dtype": "float16", "grad_scaler": {"init_scale": 64}}}


def test_any_data_set_and_loss_resume_and_verify() -> None:
    np.random.seed(1)
    result = repeats(OWN, model=Denoiser, dataset=Noisy(), loss=denoising)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert [terms["ramp"] for terms in per_step(result, "terms")] == [1, 2, 3, 4] and result.best is None

    def other(*arguments: Any) -> tl.Tensor:
        return denoising(*arguments)["noise"] * 2

    assert tl.verify(result, model=Denoiser, dataset=Noisy(), loss=other).first_differing_step == 1
    with pytest.raises(ValueError, match="data"):
        tl.verify(result, model=Denoiser, dataset=[Noisy()[0]] * 7, loss=denoising)
    with pytest.raises(ValueError, match="trained from Python"):
        tl.verify(result)
    assert "trained from Python" in command("verify", result.folder, status=2).stderr


def test_checkpointing_a_module_in_a_loss_changes_no_bit() -> None:
    def losses(model: Denoiser, batch: dict[str, tl.Tensor], step: int) -> dict[str, tl.Tensor]:
        return denoising(functools.partial(tl.checkpoint, model), batch, step)

    ours, right = (tl.train(OWN, model=Denoiser, dataset=Noisy(), loss=each) for each in (losses, denoising))
    assert per_step(ours) == per_step(right)


def test_an_own_task_validates_and_cross_validates() -> None:
    objects: dict[str, Any] = {"model": Denoiser, "dataset": Noisy(), "loss": denoising}
    best = repeats(OWN | {"data": {"val": 0.3}}, **objects).best
    assert best is not None and best.lower_is_better and best.score == pytest.approx(best.others["noise"] + 4)
    best = tl.train(OWN, val_dataset=[Noisy()[0]] * 3, validate=lambda _, items: {"count": len(items)}, **objects).best
    assert best is not None and (best.metric, best.score, best.lower_is_better) == ("count", 3, False)
    study = tl.train_folds(OWN, 2, "study", **objects)
    assert len(study.folds) == 2 and study.scores is not None and tl.verify(study, **objects)


def test_the_configs_model_trains_on_tuples_and_is_only_lent() -> None:
    kept = []

    def loss(model: tl.Module, batch: tuple[tl.Tensor, tl.Tensor], step: int) -> tl.Tensor:
        kept.append(model)
        return tl.cross_entropy(model(batch[0]), batch[1]) + tl.square(model.parameters()[0]).sum()

    items = [(image[None] / 255, mask) for image, mask in cases().values()]
    repeats(CONFIG | {"model": {"channels": [4], "in_channels": 1, "out_channels": 2}}, dataset=items, loss=loss)
    with pytest.raises(RuntimeError, match="only lent"):
        kept[0](tl.ones(1, 1, 4, 4))


class Mistake(Exception):
    pass


@pytest.mark.parametrize("place", ["factory", "forward", "loss", "loader", "cases", "monitor", "validate"])
def test_the_users_exception_arrives_as_it_is(place: str) -> None:
    mistake = Mistake()

    def at(name: str, value: Any = None, when: bool = True) -> Any:
        if name == place and when:
            raise mistake
        return value

    class Items(list[Array]):
        def __getitem__(self, index: Any) -> Any:
            return at("loader", super().__getitem__(index), threading.current_thread() is not threading.main_thread())

    class Cases(dict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            return at("cases")

    class Model(tl.Linear):
        def forward(self, x: tl.Tensor) -> Any:
            return at("forward", super().forward(x))

    class Monitor(tl.Monitor):
        def stepped(self, record: tl.StepRecord, total_steps: int) -> None:
            at("monitor")

    objects: dict[str, Any] = {
        "model": lambda: at("factory", Model(2, 1)),
        "dataset": Items([np.ones(2)] * 4),
        "loss": lambda model, batch, step: at("loss", model(batch).sum(), step == 3),
        "val_dataset": [np.ones(2)],
        "validate": lambda model, items: at("validate", {"score": 1}),
    }
    with pytest.raises(Mistake) as caught:
        tl.train(WITHOUT_MODEL, monitor=Monitor(), **({"cases": Cases(cases())} if place == "cases" else objects))
    assert caught.value is mistake and caught.traceback[-1].name == "at"


class Stateful(tl.Linear):
    def forward(self, x: tl.Tensor) -> tl.Tensor:
        self.register_buffer("last", x)
        return super().forward(x)


class Listed(tl.Module):
    def __init__(self) -> None:
        self.layers = [tl.Linear(2, 1)]


class Unseeded(list[int]):
    def __getitem__(self, index: Any) -> Any:
        return np.random.default_rng().random(2)


def total(model: tl.Module, batch: tl.Tensor, step: int) -> Any:
    return model(batch).sum()


@pytest.mark.parametrize(
    ("config", "objects", "message"),
    [
        ({"trian": {}}, {"cases": cases()}, "trian"),
        ({"seed": object()}, {"cases": cases()}, "a config holds"),
        ({}, {"cases": {"a": scene(0)[0]}}, "must be .image, target."),
        ({}, {"cases": {"a": scene(0, (8, 8, 8))}}, "model.dims=3"),
        ({}, {"cases": {"a": (scene(0)[0], scene(0, (8, 8))[1])}}, "8"),
        ({}, {"cases": cases(), "model": tl.Identity()}, "a function"),
        (CONFIG, {"cases": cases(), "model": lambda: tl.UNet()}, "channels"),
        ({}, {"cases": cases(), "model": functools.cache(lambda: tl.Conv2d(1, 2, 1))}, "new weights"),
        ({}, {"cases": cases(), "model": Listed}, "Listed.layers"),
        ({}, {"dataset": [np.ones(2)]}, "go together"),
        ({}, {"dataset": [], "loss": total, "model": lambda: tl.Linear(2, 1)}, "no item"),
        ({}, {"dataset": [np.ones(2), np.ones(3)], "loss": total, "model": lambda: tl.Linear(2, 1)}, "stacked"),
        ({}, {"dataset": Unseeded([0]), "loss": total, "model": lambda: tl.Linear(2, 1)}, "could not repeat"),
    ],
)
def test_a_wrong_config_or_input_is_a_value_error(config: Any, objects: Any, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        tl.train(config, **objects)


def test_a_loss_may_depend_on_values_that_the_planning_pass_lacks() -> None:
    def loss(model: tl.Module, batch: tl.Tensor, step: int) -> Any:
        result = model(batch)
        return result[result != 0].max() * (1 / np.from_dlpack(batch).sum().item())

    repeats(WITHOUT_MODEL, dataset=[np.ones(2)], loss=loss, model=lambda: tl.Linear(2, 1))


def test_state_that_a_checkpoint_would_miss_is_refused() -> None:
    with pytest.raises(RuntimeError, match="'last'"):
        tl.train({}, dataset=[np.ones(2)], loss=total, model=lambda: Stateful(2, 1))


PLUGIN = """
import numpy as np, tapeline as tl
from pathlib import Path

def invert(patch, random, chance=0.5):
    if random.random() < chance:
        patch.image = -patch.image

tl.register_op("soft", expression=lambda x: x / (1 + abs(x)), derivative=lambda x, g: g / (1 + abs(x)) ** 2)
tl.register_model("tiny", lambda in_channels, out_channels, width=2: tl.Sequential(
    tl.Conv2d(in_channels, width, 1), tl.OpLayer("soft"), tl.Conv2d(width, out_channels, 1)))
tl.register_loss("scaled", lambda prediction, target, scored, by=1.0: by * tl.cross_entropy(prediction, target))
tl.register_schedule("halved", lambda done, total: 0.5**done)
tl.register_augmentation("invert", invert)
tl.register_score("area", lambda prediction, target, spacing: target.sum())
tl.register_task("fit", lambda file, power: tl.Task(np.load(file), lambda model, x, step: (model(x) ** power).mean()),
                 {"file": Path("."), "power": 2})
"""


def test_a_python_file_is_a_plugin() -> None:
    sections: dict[str, Any] = {
        "model": {"type": "tiny", "width": 3},
        "loss": {"scaled": {"by": 2}},
        "schedule": "halved",
    }
    project(Path("data"), plugins=["mine.py"], data={"augment": {"custom": ["invert"]}}, **sections)
    Path("data/mine.py").write_text(PLUGIN)
    command("train", "data", "--out", "run")
    command("verify", "run")
    assert per_step(Path("run"), "lr") == [0.01, 0.005, 0.0025, 0.00125]
    assert per_step(tl.train("data")) == per_step(Path("run"))
    assert per_step(tl.train("data", overrides={"data.augment.custom": []})) != per_step(Path("run"))
    assert tl.load_safetensors("run/model.safetensors")["0.weight"].shape == (3, 1, 1, 1)
    command("predict", "run", "data/images", "--out", "results", "--plugin", "data/mine.py")
    assert str(float(scene(0)[1].sum())) in str(tl.score(scene(1)[1], scene(0)[1], score="area"))
    with pytest.raises(ValueError, match="loss.scaled.*'times'"):
        tl.train("data", overrides={"loss.scaled.times": 1})

    np.save("data/items.npy", np.ones((3, 1, 2, 2)))
    Path("data/fit.yaml").write_text(
        "{plugins: [mine.py], model: {type: tiny, in_channels: 1, out_channels: 1},"
        " data: {task: fit, file: items.npy}, train: {steps: 3}}"
    )
    assert tl.verify(tl.train("data/fit.yaml"))
    Path("data/mine.py").write_text("1 / 0")
    assert "line 1, in <module>" in command("train", "data", status=1).stderr


def test_tensorboard_has_each_step_once_also_after_a_resume() -> None:
    for stop in (2, None):
        result = tl.train(CONFIG, "run", cases=cases(), stop_after=stop, resume=True, tensorboard=True)
    tl.write_tensorboard(tl.train(CONFIG, "plain", cases=cases()))
    for folder in ("run", "plain"):
        events = EventAccumulator(f"{folder}/tensorboard").Reload()
        assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(per_step(result, "loss"))
        assert [each.step for each in events.Scalars("val/dice")] == [4]


def test_a_loss_that_takes_gradients_is_validated(tmp_path: Path) -> None:
    def penalty(model: tl.Module, x: tl.Tensor, step: int) -> tl.Tensor:
        (slope,) = tl.grad((x.requires_grad_() ** 2).sum() + 0 * model(x).sum(), x, create_graph=True)
        return tl.square(slope).mean()

    task: Any = {"model": lambda: tl.Linear(2, 1), "dataset": [np.full(2, 3.0)] * 4, "loss": penalty}
    trained = tl.train({"data": {"val": 0.5}, "train": {"steps": 2, "batch_size": 1}}, out=tmp_path / "run", **task)
    assert trained.best is not None and trained.best.score == 36
    assert not tl.verify(trained, **task).difference
