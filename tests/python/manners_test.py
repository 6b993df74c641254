"""How the package lives in an interpreter: threads, signals, forks, warnings, progress, memory and wrong calls."""

import html
import inspect
import itertools
import os
import pty
import signal
import subprocess
import sys
import threading
import types
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from helpers import CONFIG, cases, per_step, scene, script

import tapeline as tl

pytestmark = pytest.mark.filterwarnings("ignore::tapeline.TapelineWarning")


def test_other_threads_run_while_it_computes() -> None:
    # The interpreter never takes the GIL away within this interval, so the helper gets it only if it is released.
    interval, released, seen = sys.getswitchinterval(), threading.Lock(), []
    x = tl.randn(600, 600)
    released.acquire()
    helper = threading.Thread(target=lambda: seen.append(released.acquire()))
    helper.start()
    sys.setswitchinterval(1000)
    try:
        for _ in range(20):
            x = x @ x
        released.release()
        tl.evaluate()
        assert seen
    finally:
        sys.setswitchinterval(interval)
        helper.join()


def test_threads_share_tensors_and_train_side_by_side() -> None:
    weight, prints = tl.ones(8, requires_grad=True), []

    def work(index: int) -> None:
        for _ in range(100):
            (weight * 2).sum().backward()
        prints.append(tl.train(CONFIG, f"run{index}", cases=cases(), progress=False).fingerprint)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert weight.grad is not None and weight.grad.tolist() == [600] * 8 and prints == prints[:1] * 3


class Signalling(tl.Monitor):
    def __init__(self, *signals: int) -> None:
        self.signals = signals

    def stepped(self, record: tl.StepRecord, total_steps: int) -> None:
        for number in self.signals if record.step == 2 else ():
            signal.raise_signal(number)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_and_raises(presses: int) -> None:
    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tl.train(CONFIG, "run", cases=cases(), monitor=Signalling(*[signal.SIGINT] * presses))
    assert signal.signal(signal.SIGINT, outer) is signal.default_int_handler
    assert ('"stopped"' in Path("run/run.json").read_text()) == (presses == 1)
    assert per_step(tl.train(CONFIG, "run", cases=cases(), resume=True)) == per_step(tl.train(CONFIG, cases=cases()))


def test_sigterm_saves_before_it_ends_the_process() -> None:
    code = "from manners_test import *; tl.train(CONFIG, 'run', cases=cases(), monitor=Signalling(signal.SIGTERM))"
    script(code, status=-signal.SIGTERM)
    assert '"stopped"' in Path("run/run.json").read_text()


def test_warnings_are_pythons_and_point_at_the_caller() -> None:
    with pytest.warns(tl.TapelineWarning) as heard:
        predictor = tl.Predictor(tl.train(CONFIG, cases=cases()), average_flips=True)
        found = predictor.predict(scene(0)[0])
    assert "flips" in found.warnings[-1] == str(heard[-1].message) and {each.filename for each in heard} == {__file__}
    Path(tl.train(CONFIG, "run", cases=cases(), stop_after=2), "checkpoint.safetensors").unlink()
    with warnings.catch_warnings(action="error"), pytest.raises(tl.TapelineWarning, match="checkpoint"):
        tl.train(CONFIG, "run", cases=cases(), resume=True)


def test_progress_is_lines_in_a_log_and_a_bar_on_a_terminal(capfd: pytest.CaptureFixture[str]) -> None:
    tl.train(CONFIG, cases=cases(), progress=False)
    assert capfd.readouterr() == ("", "")
    result = tl.train(CONFIG, cases=cases())
    log = capfd.readouterr().err
    assert "step 4/4  loss" in log and f"validation {result.best}  (best)" in log and "\r" not in log

    ours, theirs = pty.openpty()
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from helpers import *; "
    command = [sys.executable, "-B", "-c", code + "tl.train(CONFIG, cases=cases())"]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"\r\x1b[K[======  " in os.read(ours, 1 << 16)


def test_a_notebook_shows_a_bar_and_the_report(monkeypatch: pytest.MonkeyPatch) -> None:
    shown: list[str] = []

    def display(bundle: dict[str, str], **_: Any) -> Any:
        shown.append(bundle["text/html"])
        return types.SimpleNamespace(update=display)

    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    result = tl.train(CONFIG, cases=cases())
    assert shown[-1].startswith('<progress value="1.000"></progress> step 4/4')
    assert html.escape((result.folder / "report.html").read_text()) in str(result._repr_html_())


def test_it_survives_fork_also_while_another_thread_computes() -> None:
    script("""
        import multiprocessing, threading
        tl.set_thread_count(3)
        x = tl.randn(300, 300)
        def work(threads):
            tl.set_thread_count(threads)
            return tl.fingerprint(x @ x + pending)
        def keep_busy():
            while True:
                (x @ x).sum().item()
        threading.Thread(target=keep_busy, daemon=True).start()
        pending = x * 2
        with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
            assert pool.map_async(work, [1, 2, 3, 4] * 2, 1).get(200) == [work(3)] * 8
    """)


def test_a_lazy_loop_does_not_grow_without_bound() -> None:
    script("""
        import resource
        block, total, count = np.ones(1 << 20, np.float32), tl.zeros(()), tl.zeros(())
        for _ in range(300):
            total = total + tl.tensor(block).mean()
        for _ in range(70_000):
            count = count + 1
        assert (total.item(), count.item()) == (300, 70_000)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 500 << 10
    """)


def test_importing_loads_nothing_but_numpy() -> None:
    script("""
        loaded = {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
        assert not loaded & {"torch", "tensorboard", "IPython", "PIL", "yaml"}, loaded
    """)


def call_with_anything() -> None:
    """Calls each function and method of the engine with seeded nonsense, and reads what comes back."""
    random = np.random.default_rng(0)
    tensors = [tl.ones(shape) for shape in ((), (0,), (3,), (2, 3), (1, 2, 4, 4), (2, 2, 1, 1), (1, 0, 2, 2), (1,) * 8)]
    tensors += [
        tl.tensor([[0, 7], [-1, 1]]),
        tl.tensor([True]),
        tl.ones(2, 2, requires_grad=True),
        tl.ones(1, 2, 2).half(),
    ]
    others = [
        None,
        -1,
        0,
        1,
        2,
        2**31,
        -(2**63),
        1e300,
        float("nan"),
        "a",
        [],
        [0],
        [2, -1],
        [1] * 9,
        tl.int16,
        tensors[2:4],
    ]
    modules = {"tapeline.functional", "tapeline.tensors", "tapeline.layers", "tapeline.numbered", "tapeline.optim"}
    targets = [each for each in vars(tl).values() if getattr(each, "__module__", "") in modules]
    targets += [each for name, each in vars(tl.Tensor).items() if inspect.isfunction(each) and name[-4:] != "it__"]
    ops = [tl.find_op(name) for name in tl.registered_ops()]

    def pick(choices: list[Any]) -> Any:
        return choices[random.integers(len(choices))]

    for target, _ in itertools.product(targets + ops, range(int(os.environ.get("CALLS_EACH", 40)))):
        is_op = isinstance(target, tl.Op)
        count = max(target.arity, 1) if is_op else random.integers(1, 5)
        arguments = [
            pick(tensors if is_op or random.random() < 0.8 / (1 + place) else others) for place in range(count)
        ]
        options = {name: pick(others) for name in target.options if random.random() < 0.4} if is_op else {}
        with suppress(Exception):
            result = target(*arguments, **options)
            if result.numel() < 1 << 20:
                result.numpy()
                result.sum().backward()
        result = None
        with suppress(Exception):
            tl.evaluate()


def test_no_call_crashes_the_interpreter() -> None:
    script("""
        import resource, threading, manners_test
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        tl.set_thread_count(1)
        manners_test.call_with_anything()

        x = tl.ones((), requires_grad=True)
        for _ in range(30_000):
            x = x * 1
        del x
        endless = tl.register_op("endless", composition=lambda x: endless(x))
        hollow = tl.Tensor.__new__(tl.Tensor)
        for mistake in (lambda: endless(tl.ones(1)), hollow.sum, lambda: tl.load_safetensors("\\udcff")):
            try:
                mistake()
            except (RecursionError, TypeError, ValueError):
                continue
            raise AssertionError
        unfinished = tl.autocast(), tl.no_grad()
        thread = threading.Thread(target=lambda: [each.__enter__() for each in unfinished])
        thread.start(), thread.join()
        left_pending = tl.from_dlpack(np.ones(2)), tl.ones(2) + 1
    """)


def test_checkpoints_run_beside_a_training(tmp_path: Path) -> None:
    code = """
import sys, threading, numpy as np, tapeline as tl
task = dict(dataset=[np.ones(2)] * 4, model=lambda: tl.Linear(2, 1), loss=lambda model, x, step: model(x).mean())
config = {"train": {"steps": 40, "batch_size": 2}}
thread = threading.Thread(target=lambda: print(tl.train(config, out=sys.argv[1], progress=False, **task).step))
thread.start()
x = tl.ones(1, requires_grad=True)
while thread.is_alive():
    tl.checkpoint(tl.square, x).backward()
    assert tl.grad(tl.checkpoint(tl.square, x), x)[0].item() == 2
"""
    command = [sys.executable, "-c", code, str(tmp_path / "run")]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout == "40\n"
