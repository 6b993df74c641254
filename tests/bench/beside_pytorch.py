"""Layers, training steps, predictions and other people's networks beside their peers, and what each switch costs.

The sides take turns. Noise only adds time, so each side's fastest round counts. It prints the tables of
docs/performance.md.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image

# The command line sets these.
SETTINGS = argparse.Namespace(threads=2, rounds=3)
# Keeps freed memory in the process, which is PyTorch at its fastest.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_MAX_": "0"}
PEER = [sys.executable, "-B", str(Path(__file__).with_name("pytorch_peer.py"))]
ONNX_PEER = [sys.executable, "-B", str(Path(__file__).with_name("onnx_peer.py"))]
# For each side and round.
LAYER_SECONDS = 0.06
BFLOAT16 = "precision.dtype=bfloat16"
# What each is measured against, and the settings of the two sides.
SWITCHES: dict[str, tuple[str, list[str], list[str]]] = {
    "float16": ("float32", ["precision.dtype=float16"], []),
    "Fusion": ("none", [], ["fusion.enabled=false"]),
    "Upsampling in float32": ("in bfloat16", [BFLOAT16], [BFLOAT16, "precision.policy.upsample=fallthrough"]),
}
HEADINGS = {
    "train": [
        "Workload",
        "float32 step",
        "Speed beside PyTorch",
        "Memory beside PyTorch",
        "bfloat16 step beside ours in float32",
        "Its speed beside PyTorch in float32",
    ],
    "autocast": ["Workload", "PyTorch's step under autocast", "Speed of ours in bfloat16"],
    "predict": ["Workload", "One image", "Speed beside PyTorch", "Beside ONNX Runtime", "Beside OpenVINO"],
    "network": ["Network", "tapeline", "Speed beside PyTorch"],
    "layer": ["Layer", "tapeline", "Speed beside PyTorch", "GFLOP/s"],
    "switch": ["Switch", "Against", "Time", "Memory"],
    "cores": ["Workload", "Measured gain on 2 threads", "Modelled on 16 cores", "Modelled on 64"],
}


class Cost(NamedTuple):
    seconds: float
    mebibytes: float = 0
    # The part of `seconds` that a command takes anyway, from a run of its own.
    start_up: float = 0


@dataclass
class Workload:
    inputs: int
    classes: int
    options: dict[str, Any]
    batch: int
    size: list[int]
    steps: int

    def model(self) -> dict[str, Any]:
        return {"dims": len(self.size), "in_channels": self.inputs, "out_channels": self.classes, **self.options}


WORKLOADS = {
    "small": Workload(1, 2, {"channels": [16, 32, 64, 128]}, 8, [128, 128], 20),
    "wide": Workload(3, 12, {"channels": [64, 128, 256, 512, 512]}, 1, [240, 320], 6),
    "volume": Workload(1, 3, {"channels": [16, 32, 64, 128], "norm": "instance"}, 2, [48, 48, 48], 8),
}
NNUNET = {"norm": "instance", "activation": "leaky_relu", "downsample": "conv", "upsample": "transposed"}
# These are only trained.
OTHER_WORKLOADS = {
    "nnunet": Workload(1, 3, {"channels": [32, 64, 128, 256], **NNUNET}, 2, [40, 56, 40], 6),
    "resnet": Workload(3, 12, {"type": "resnet_unet", "encoder": "resnet18"}, 8, [128, 160], 8),
    "convnext_16": Workload(1, 2, {"type": "convnext_unet", "channels": [16, 32, 64]}, 8, [128, 128], 16),
    "convnext_48": Workload(3, 12, {"type": "convnext_unet", "channels": [48, 96, 192]}, 8, [128, 128], 8),
}


def built(command: str, name: str) -> str:
    return str(Path(command).absolute().parent / "tests" / "bench" / name)


def run(command: list[str], environment: dict[str, str] | None = None, given: str = "") -> tuple[Cost, str]:
    # GNU time reports the peak, since a child of this process would start with this one's.
    metered, variables = ["time", "--format=%M", *command], {**os.environ, **(environment or {})}
    start = time.perf_counter()
    done = subprocess.run(metered, input=given, capture_output=True, text=True, env=variables, check=False)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return Cost(time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024), done.stdout


def processor() -> tuple[str, set[str]]:
    """Its name, and the instructions that matter here."""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = (
        f"{facts.get('model name', platform.machine())} (family {facts.get('cpu family')}, model {facts.get('model')})"
    )
    return name, set(facts.get("flags", "").split()) & {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}


@cache
def peer() -> subprocess.Popen[str]:
    """One process serves all of PyTorch's jobs, since importing it takes longer than most."""
    pipe = subprocess.PIPE
    return subprocess.Popen(PEER, stdin=pipe, stdout=pipe, text=True, env={**os.environ, **KEEP_MEMORY})


class PyTorchJob:
    """The first round tries both memory formats, and the others take the faster."""

    def __init__(self, **job: Any) -> None:
        self.job, self.formats = {"threads": SETTINGS.threads, "repeats": 2, **job}, [True, False]

    def line(self, channels_last: bool, **changes: Any) -> str:
        return json.dumps({**self.job, "channels_last": channels_last, **changes})

    def seconds(self, channels_last: bool) -> float:
        process = peer()
        assert process.stdin and process.stdout
        print(self.line(channels_last), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    def __call__(self) -> Cost:
        seconds, channels_last = min((self.seconds(choice), choice) for choice in self.formats)
        self.formats = [channels_last]
        return Cost(seconds)

    def least_mebibytes(self) -> float:
        """In processes of its own, with the stock allocator."""
        return min(run(PEER, given=self.line(choice, repeats=1))[0].mebibytes for choice in (True, False))


def write_pairs(folder: Path, workload: Workload, size: list[int], count: int) -> None:
    """Blocks of classes under noise."""
    random = np.random.default_rng(0)
    for index in range(count):
        mask = random.integers(workload.classes, size=[-(-extent // 16) for extent in size], dtype=np.uint8)
        mask = np.kron(mask, np.ones([16] * len(size), np.uint8))[tuple(map(slice, size))]
        image = (mask[..., None] * 16 + random.integers(64, size=[*size, workload.inputs])).astype(np.uint8).squeeze()
        for kind, pixels in (("images", image), ("masks", mask)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            if len(size) == 3:
                tifffile.imwrite(folder / kind / f"{index}.tif", pixels, photometric="minisblack")
            else:
                Image.fromarray(pixels).save(folder / kind / f"{index}.png")


class Project:
    """A workload's files. Times are differences between a long and a short command, which leaves out starting up."""

    def __init__(self, command: str, scratch: Path, workload: Workload) -> None:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self.command, self.folder, self.workload = command, folder, workload
        write_pairs(folder, workload, workload.size, 8)
        is_example = workload.options.get("type") == "convnext_unet"
        config = {
            "plugins": [built(command, "libbenchmarked_convnext.so")] if is_example else [],
            "model": workload.model(),
            "data": {"train": {"images": "images", "targets": "masks"}, "val": 0, "patch": workload.size},
            "loss": {"cross_entropy": 1},
            "train": {"batch_size": workload.batch},
        }
        (folder / "config.yaml").write_text(json.dumps(config))

    def train(self, steps: int, *settings: str, threads: int = 0) -> Cost:
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        arguments = [str(self.folder / "config.yaml"), f"train.steps={steps}", *settings]
        flags = ["--out", str(self.folder / "run"), f"--threads={threads or SETTINGS.threads}"]
        return run([self.command, "train", *arguments, *flags])[0]

    def step(self, *settings: str, threads: int = 0) -> Cost:
        count = self.workload.steps
        short, long = (self.train(steps, *settings, threads=threads) for steps in (2, 2 + count))
        return Cost(long.seconds / count, long.mebibytes, short.seconds / count)

    def pytorch_step(self, autocast: bool = False) -> PyTorchJob:
        model, shape = self.workload.model(), [self.workload.batch, self.workload.inputs, *self.workload.size]
        return PyTorchJob(task="train", model=model, shape=shape, autocast=autocast)

    def modelled_gain(self, cores: int) -> float:
        flags = ["--profile", f"--cores={cores}", "--json"]
        output = run([self.command, "explain", str(self.folder / "config.yaml"), *flags])[1]
        return float(json.loads(output)["modelled_speedup"])

    def prediction_shape(self) -> list[int]:
        return [1, self.workload.inputs, *([512, 512] if len(self.workload.size) == 2 else [96, 96, 96])]

    @cached_property
    def trained(self) -> Path:
        """A run to predict with. The images for it lie in `new`."""
        write_pairs(self.folder / "new", self.workload, self.prediction_shape()[2:], self.workload.steps // 2 + 1)
        self.train(1)
        return (self.folder / "run").rename(self.folder / "trained")

    @cached_property
    def exported(self) -> str:
        run([self.command, "export", str(self.trained), "--out", file := str(self.folder / "model.onnx")])
        return file

    def prediction(self, *flags: str) -> Cost:
        """Of one image, with reading and writing it."""
        command = [self.command, "predict", str(self.trained)]
        images, costs = sorted((self.folder / "new" / "images").iterdir()), []
        for inputs in (images[:1], images):
            shutil.rmtree(out := self.folder / "out", ignore_errors=True)
            arguments = [*map(str, inputs), "--out", str(out), f"--threads={SETTINGS.threads}", *flags]
            costs.append(run(command + arguments)[0])
        count = len(images) - 1
        return Cost(costs[1].seconds / count, costs[1].mebibytes, costs[0].seconds / count)

    def onnx_prediction(self, runtime: str) -> Cost:
        cost, output = run(
            [*ONNX_PEER, runtime, self.exported, *map(str, [SETTINGS.threads, *self.prediction_shape()])]
        )
        return Cost(float(output.split()[-1]), cost.mebibytes)


def fastest(*sides: Callable[[], Cost]) -> list[Cost]:
    rounds = [[side() for side in sides] for _ in range(SETTINGS.rounds)]
    least = (Cost(*map(min, zip(*side, strict=True))) for side in zip(*rounds, strict=True))
    return [Cost(cost.seconds - cost.start_up, cost.mebibytes) for cost in least]


def milliseconds(cost: Cost) -> str:
    return f"{cost.seconds * 1e3:.{0 if cost.seconds >= 0.01 else 1}f} ms"


def speed(ours: Cost, other: Cost) -> str:
    return f"{other.seconds / ours.seconds:.1f}×"


def training(project: Project) -> list[str]:
    job = project.pytorch_step()
    ours, theirs, ours_lowered = fastest(project.step, job, partial(project.step, BFLOAT16))
    return [
        milliseconds(ours),
        speed(ours, theirs),
        f"{ours.mebibytes / job.least_mebibytes():.2f}",
        f"{ours_lowered.seconds / ours.seconds:.2f}",
        speed(ours_lowered, theirs),
    ]


def under_autocast(project: Project) -> list[str]:
    job = project.pytorch_step(autocast=True)
    if not processor()[1] & {"avx512_bf16", "amx_bf16"}:
        # PyTorch then takes many seconds for a step, and longer still with the channels first.
        job.formats, job.job["repeats"] = [True], 1
    ours, theirs = fastest(partial(project.step, BFLOAT16), job)
    return [milliseconds(theirs), speed(ours, theirs)]


def prediction(project: Project) -> list[str]:
    ours, pytorch, onnx_runtime, mixed, open_vino = fastest(
        project.prediction,
        PyTorchJob(task="predict", model=project.workload.model(), shape=project.prediction_shape(), repeats=1),
        partial(project.onnx_prediction, "ONNX Runtime"),
        partial(project.prediction, "--precision=mixed"),
        partial(project.onnx_prediction, "OpenVINO"),
    )
    return [milliseconds(ours), speed(ours, pytorch), speed(ours, onnx_runtime), speed(mixed, open_vino)]


def network(name: str, speedups: list[float]) -> list[str]:
    from other_networks import fastest_passes

    ours, other = map(Cost, fastest_passes(name, SETTINGS.threads, SETTINGS.rounds))
    speedups.append(other.seconds / ours.seconds)
    return [milliseconds(ours), speed(ours, other)]


def layer_names(program: str) -> list[str]:
    if not Path(program).exists():
        print(f"No layers are timed, since {program} has not been built.")
        return []
    return [name.removesuffix("/real_time") for name in run([program, "--benchmark_list_tests"])[1].split()]


def layer(program: str, name: str) -> list[str]:
    """One of kernel_benchmarks.cpp, whose label describes it to PyTorch."""
    flags = [f"--benchmark_filter=^{name}/", f"--benchmark_min_time={LAYER_SECONDS}", "--benchmark_format=json"]
    job, result = PyTorchJob(task="layer", repeats=1, seconds=LAYER_SECONDS), {}

    def on_tapeline() -> Cost:
        output = run([program, *flags], {"OMP_NUM_THREADS": str(SETTINGS.threads)})[1]
        result.update(json.loads(output)["benchmarks"][0])
        job.job |= json.loads(result["label"])
        return Cost(result["real_time"] / 1e3)

    ours, theirs = fastest(on_tapeline, job)
    rate = f"{result['FLOP'] * result['real_time'] / ours.seconds / 1e12:.0f}" if "FLOP" in result else ""
    return [milliseconds(ours), speed(ours, theirs), rate]


def switch(against: str, settings: list[str], base: list[str], project: Project) -> list[str]:
    on, off = fastest(partial(project.step, *settings), partial(project.step, *base))
    return [against, f"{on.seconds / off.seconds:.2f}", f"{on.mebibytes / off.mebibytes:.2f}"]


def cores(project: Project) -> list[str]:
    gain = speed(*fastest(partial(project.step, threads=2), partial(project.step, threads=1)))
    return [gain, *(f"{project.modelled_gain(count):.0f}×" for count in (16, 64))]


def list_cases(command: str, scratch: Path, speedups: list[float]) -> dict[str, dict[str, Callable[[], list[str]]]]:
    """For each table and each of its rows, what measures the cells after the first."""
    from other_networks import NETWORKS

    trained, program = WORKLOADS | OTHER_WORKLOADS, built(command, "kernel_benchmarks")

    def on(name: str, measure: Callable[[Project], list[str]]) -> Callable[[], list[str]]:
        return lambda: measure(Project(command, scratch, trained[name]))

    return {
        "train": {name: on(name, training) for name in trained},
        "autocast": {name: on(name, under_autocast) for name in trained},
        "predict": {name: on(name, prediction) for name in WORKLOADS},
        "network": {name: partial(network, name, speedups) for name in NETWORKS},
        "layer": {name: partial(layer, program, name) for name in layer_names(program)},
        "switch": {name: on("small", partial(switch, *sides)) for name, sides in SWITCHES.items()},
        "cores": {name: on(name, cores) for name in WORKLOADS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", help="tapeline, in a build with kernel_benchmarks and benchmarked_convnext")
    parser.add_argument("words", nargs="*", help="each picks the cases whose names hold it, as 'layer' or 'train wide'")
    parser.add_argument("--rounds", type=int, help="for each side (default: %(default)s)", default=SETTINGS.rounds)
    parser.add_argument("--threads", type=int, help="for each side (default: %(default)s)", default=SETTINGS.threads)
    parser.add_argument("--list", action="store_true", help="only names the cases")
    parser.parse_intermixed_args(namespace=SETTINGS)
    name, instructions = processor()
    print(f"{name}, with {', '.join(sorted(instructions)) or 'no AVX2'}; PyTorch {metadata.version('torch')}")
    print(f"{SETTINGS.threads} threads, the fastest of {SETTINGS.rounds} rounds")
    speedups: list[float] = []
    with tempfile.TemporaryDirectory() as scratch:
        tables = list_cases(SETTINGS.command, Path(scratch), speedups)
        names = [f"{table} {row}" for table, rows in tables.items() for row in rows]
        for word in SETTINGS.words:
            if not any(word in name for name in names):
                parser.error(f"no case has '{word}' in its name; --list names them")
        chosen = [name for name in names if any(word in name for word in SETTINGS.words or [""])]
        if SETTINGS.list:
            print(*chosen, sep="\n")
            return
        for table, rows in tables.items():
            if wanted := [row for row in rows if f"{table} {row}" in chosen]:
                print(f"\n| {' | '.join(HEADINGS[table])} |\n|{'---|' * len(HEADINGS[table])}")
            for row in wanted:
                print(f"| {' | '.join([row, *rows[row]()])} |", flush=True)
            if table == "network" and wanted:
                print(f"| Geometric mean | | {statistics.geometric_mean(speedups):.1f}× |")


if __name__ == "__main__":
    main()
