"""The main job, from an installed wheel and with nothing else: `./dev try-wheel` runs it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import tapeline as tl

with tempfile.TemporaryDirectory() as scratch:
    folder, command = Path(scratch), Path(sys.executable).with_name("tapeline")
    run = tl.train(tl.sample(folder / "data"), folder / "run", overrides={"train.steps": 60})
    assert run.best is not None and run.best.score > 0.5, run.best
    subprocess.run([command, "verify", run, "--steps", "5"], check=True)
    subprocess.run([command, "predict", run, folder / "data/val/images", "--out", folder / "results"], check=True)
    subprocess.run([command, "export", run, "--out", folder / "model.onnx"], check=True)
    assert tl.score(folder / "results", folder / "data/val/masks")["dice"] > 0.5
    assert (Path(tl.__file__).parent / "py.typed").exists() and Path(tl.__file__).is_relative_to(sys.prefix)
print("The wheel works.")
