"""Prediction, scores, `plan` and export, on arrays and as plain values."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from helpers import CONFIG, WITHOUT_MODEL, cases, command, per_step, project, scene
from PIL import Image

import tapeline as tl

pytestmark = pytest.mark.filterwarnings("ignore::tapeline.TapelineWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    masks = {name: (image, mask * 255) for name, (image, mask) in cases().items()}
    return tl.train(CONFIG, tmp_path_factory.mktemp("run"), cases=masks, overrides={"train.steps": 60}).folder


def test_an_array_is_predicted_as_its_file_is(model: Path) -> None:
    image, mask = scene(20, (40, 50))
    Image.fromarray(image).save("a.png")
    command("predict", model, "a.png", "--out", "results")
    right, predictor = np.asarray(Image.open("results/a.png")), tl.Predictor(model, probabilities=True)
    found = predictor.predict(image)
    assert found.result.dtype == np.uint8 and (found.result == right).all() and (right == mask * 255).mean() > 0.97
    assert found.probabilities is not None and (found.probabilities.argmax(-1) * 255 == right).all()
    for same in ("a.png", image[..., None], image.T.copy().T, tl.tensor(image)):
        assert (predictor.predict(same).result == right).all()
    assert predictor.predict(np.stack([image] * 2)).result.tolist() == [right.tolist()] * 2
    assert (np.asarray(Image.open(tl.Predictor(model).predict_files("a.png", "more")["results"][0])) == right).all()


@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros(3),
        np.zeros((0, 4)),
        np.full((4, 4), np.nan),
        [["a"]],
        np.ma.array(np.eye(4), mask=np.eye(4) > 0),
        np.ones((2,) * 5),
    ],
)
def test_what_is_no_image_is_a_value_error(model: Path, wrong: Any) -> None:
    with pytest.raises(ValueError):
        tl.Predictor(model).predict(wrong)


def test_an_array_in_other_units_is_refused_unless_it_is_accepted() -> None:
    run, image = tl.train(CONFIG, cases=cases()), scene(0)[0] * 1000.0
    with pytest.raises(ValueError, match="unlike"):
        tl.Predictor(run).predict(image)
    assert tl.Predictor(run, accept_unlike=True).predict(image).warnings


def test_colours_first_or_last_train_as_their_files() -> None:
    last = {name: (np.dstack([image, image // 2, 255 - image]), mask) for name, (image, mask) in cases().items()}
    right = tl.train(project(Path("data"), last))
    opaque = {name: (np.asarray(Image.fromarray(each).convert("RGBA")), mask) for name, (each, mask) in last.items()}
    assert per_step(tl.train(CONFIG, cases=opaque)) == per_step(tl.train(project(Path("opaque"), opaque)))
    first = {name: (np.moveaxis(image, -1, 0), mask.astype(np.int64)) for name, (image, mask) in last.items()}
    assert per_step(tl.train(CONFIG, cases=last)) == per_step(tl.train(CONFIG, cases=first)) == per_step(right)
    predictor = tl.Predictor(right, probabilities=True)
    ours, theirs = (predictor.predict(each["s0"][0]).probabilities for each in (first, last))
    np.testing.assert_equal(ours, theirs)


def test_volumes_with_a_spacing_and_regression() -> None:
    volumes = [scene(seed, (8, 8, 8))[0] for seed in range(3)]
    pairs = [(tl.Image(each, (2, 1, 1), "mm"), each / 255) for each in volumes]
    run = tl.train(CONFIG, cases=pairs, overrides={"model.dims": 3, "data.task": "regression"})
    result = tl.Predictor(run).predict(pairs[0][0]).result
    assert result.shape == (8, 8, 8) and result.dtype.kind == "f"


def test_scores_of_arrays_are_those_of_files(model: Path) -> None:
    truth, guess = scene(0)[1], scene(1)[1]
    found = tl.score({"a": guess}, {"a": truth})
    assert found["dice"] == pytest.approx(2 * (truth & guess).sum() / (truth.sum() + guess.sum()))
    assert tl.score(guess > 0, truth)["dice"] == found["dice"]
    pairs = {name: (image, mask * 255) for name, (image, mask) in cases(3).items()}
    project(Path("data"), pairs)
    right = json.loads(command("eval", model, "--images", "data/images", "--targets", "data/masks", "--json").stdout)
    predictor = tl.Predictor(model)
    assert predictor.evaluate("data/images", "data/masks") == right
    assert predictor.evaluate(pairs)["dice"] == right["dice"]
    assert tl.score("data/masks", "data/masks")["dice"] == 1


def test_scores_and_plans_of_arrays_know_their_spacing(model: Path) -> None:
    truth, guess = np.zeros((2, 32, 32), np.uint8)
    truth[8:20, 8:20] = guess[11:23, 8:20] = 1
    assert tl.score(guess, truth)["hd95"] == 3
    for pair in (guess, tl.Image(truth, (0.5, 0.5), "um")), (tl.Image(guess, (0.5, 0.5), "um"), truth):
        assert tl.score(*pair)["hd95"] == 1.5

    plain = {name: (image, mask * 255) for name, (image, mask) in cases(3).items()}
    scaled = {name: (tl.Image(image, (0.5, 0.5), "um"), mask) for name, (image, mask) in plain.items()}
    predictor = tl.Predictor(model)
    assert predictor.evaluate(scaled)["hd95"] == pytest.approx(predictor.evaluate(plain)["hd95"] / 2)

    mixed = {
        name: (tl.Image(pair[0], (1 + n % 2,) * 2, "mm"), pair[1]) for n, (name, pair) in enumerate(cases().items())
    }
    assert tl.plan(mixed, minutes=0.05)["data"]["spacing"]


def test_a_spacing_a_bare_mask_and_a_result_follow_the_arrays_axes() -> None:
    volumes = [scene(seed, (8, 16, 12)) for seed in range(3)]
    upright = [(tl.Image(image, (4, 1, 2), "mm"), mask) for image, mask in volumes]
    turned = [
        (tl.Image(np.moveaxis(image, 0, -1), (1, 2, 4), "mm", axes="YXZ"), np.moveaxis(mask, 0, -1))
        for image, mask in volumes
    ]
    named = [(image, tl.Image(pair[1].T, axes="XYZ")) for (image, _), pair in zip(turned, volumes, strict=True)]
    settings = {"model.dims": 3, "data.spacing": [2, 2, 2]}
    runs = [tl.train(CONFIG, cases=each, overrides=settings) for each in (upright, turned, named)]
    assert per_step(runs[0]) == per_step(runs[1]) == per_step(runs[2])
    predictor = tl.Predictor(runs[0], probabilities=True)
    right, found = (predictor.predict(each[0][0]) for each in (upright, turned))
    np.testing.assert_array_equal(found.result, np.moveaxis(right.result, 0, 2))
    np.testing.assert_array_equal(found.probabilities, np.moveaxis(right.probabilities, 0, 2))
    mask = scene(1)[1]
    assert tl.score(mask, tl.Image(mask, axes="XY"))["dice"] == 1


@pytest.mark.parametrize("kind", [np.uint32, np.float64])
def test_large_ids_are_refused_on_either_side_and_large_values_are_not(kind: Any) -> None:
    small = np.arange(1, 5).repeat(64).reshape(16, 16)
    large = (small + 10**8).astype(kind)
    for pair in (small, large), (large, small):
        with pytest.raises(tl.InputError, match="number the objects from 1"):
            tl.score(*pair, task="instances")
    assert tl.score(large, large, task="regression")["ssim"] == 1
    assert tl.score({1: small}, {"1": small}, settings={"data.task": "instances"})["true_objects"] == 4


def test_a_plan_of_arrays_minds_the_scored_pixels() -> None:
    scored = np.ones((32, 32), bool)
    scored[:4] = False
    given = {name: (image, np.where(scored, mask, 7), scored) for name, (image, mask) in cases().items()}
    assert len(tl.plan(given, minutes=0.05)["data"]["classes"]) == 2


def test_slices_of_arrays_are_planned_and_evaluated() -> None:
    volumes = [scene(seed, (6, 16, 16)) for seed in range(3)]
    assert tl.plan(volumes, 0.05, settings={"data": {"slices": True}})["model"]["dims"] == 2
    predictor = tl.Predictor(tl.train(CONFIG, cases=volumes, overrides={"data.slices": True}))
    scores = predictor.evaluate(volumes)
    assert len(scores["images"]) == 3 and scores["trained_on"] is None
    with pytest.raises(tl.InputError, match="in pairs"):
        predictor.evaluate(*zip(*volumes, strict=True))


def test_a_plan_is_a_config_that_trains() -> None:
    on_arrays, on_files = tl.plan(cases(), minutes=0.05), tl.plan(project(Path("data")), 0.05, out="planned.yaml")
    assert "train" not in on_arrays["data"] and on_files == tl.load_config("planned.yaml")
    assert tl.train(on_arrays, cases=cases(), stop_after=1).step == tl.train(on_files, stop_after=1).step == 1
    assert tl.check("planned.yaml")["memory"]["peak_bytes"] > 0


def test_a_python_model_predicts_and_exports_and_is_asked_for(model: Path) -> None:
    class Cropped(tl.Module):
        def forward(self, x: tl.Tensor) -> tl.Tensor:
            return x[:, :, 1:-1, 2:]

    def make() -> tl.Module:
        return tl.Sequential(tl.Conv2d(1, 3, 3, padding=2), Cropped(), tl.BatchNorm(3), tl.ReLU(), tl.Conv2d(3, 2, 1))

    run = tl.train(WITHOUT_MODEL, cases=cases(), model=make)
    assert tl.Predictor(run, model=make).predict(scene(0)[0]).result.shape == (32, 32)
    with pytest.raises(ValueError, match="model="):
        tl.Predictor(run)
    with pytest.raises(ValueError, match="not trained with `model=`"):
        tl.Predictor(model, model=make)
    assert tl.export(run, "model.onnx", model=make)["input"]["name"] and Path("model.onnx").stat().st_size > 500
    assert tl.compare(run, model)
