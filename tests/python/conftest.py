"""Each test starts in an empty folder, on one thread and with the seed 0."""

from collections.abc import Iterator
from pathlib import Path

import pytest

import tapeline as tl


@pytest.fixture(autouse=True)
def fresh_start(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.chdir(tmp_path)
    tl.set_thread_count(1)
    tl.manual_seed(0)
    yield
    tl.set_eager(False)
    tl.set_fusion()
    tl.set_deterministic(True)
