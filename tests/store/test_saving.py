import threading
from itertools import pairwise
from types import SimpleNamespace

import pytest

from lessjob.store import FolderStore, saving
from lessjob.store.chain import Chain
from lessjob.store.saving import Saver


@pytest.fixture
def chain(tmp_path):
    return Chain(
        FolderStore(tmp_path),
        "work",
    )


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(saving, "time", clock)
    return clock


def test_the_interval_starts_short_and_grows_to_the_one_asked_for(chain, clock):
    saves = [0]
    with Saver(chain, 60) as saver:
        for clock.now in range(500):
            if saver.due:
                saver.save(dict, done=len(saves), total=500)
                saver._wait()
                saves.append(clock.now)
    gaps = [later - earlier for earlier, later in pairwise(saves)]
    assert gaps == sorted(gaps) and gaps[:5] == [10] * 5 and gaps[-3:] == [60] * 3


def test_a_slow_save_is_made_less_often(chain, clock):
    def slow():
        clock.now += 10
        return {}

    with Saver(chain, 60) as saver:
        assert not saver.due
        clock.now = 60
        assert saver.due
        saver.save(slow, done=1, total=2)
    clock.now = 259
    assert not saver.due
    clock.now = 260  # 10 s is 5% of the 200 since that save began
    assert saver.due


def test_work_goes_on_during_an_upload_and_its_failure_is_not_lost(chain):
    release = threading.Event()

    def upload(*_):
        assert release.wait(60)
        raise OSError("the disk is full")

    chain.store.upload = upload
    with pytest.raises(OSError, match="disk is full"), Saver(chain, 60) as saver:
        saver.save(lambda: {"file": b"data"})
        release.set()
    assert not chain.commits
