"""What the message of a dead rank says of the cause."""

import signal

import pytest

from nbdist.engine.files import RankFiles
from nbdist.protocol.hosts import RankExit
from nbdist.supervisor.failures import describe_death
from nbdist.system.oom_kills import OomWatcher


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("cgroups", "counter_path"),
    [
        ("0::/job/step", "sys/fs/cgroup/job/memory.events"),
        ("4:memory:/job\n0::/", "sys/fs/cgroup/memory/job/memory.oom_control"),
        ("0::/", "proc/vmstat"),
    ],
)
def test_only_a_recent_kill_is_evidence(tmp_path, cgroups, counter_path):
    def write_counter(path, count):
        write_file(tmp_path / path, f"oom_kill_disable 0\noom 9\noom_kill {count}\n")

    write_file(tmp_path / "proc/self/cgroup", cgroups)
    write_counter(counter_path, 4)
    watcher = OomWatcher(tmp_path)
    if counter_path != "proc/vmstat":
        write_counter("proc/vmstat", 100)  # in another cgroup
    assert not watcher.has_recent_kill()
    write_counter(counter_path, 5)
    watcher.record_sample()
    assert watcher.has_recent_kill()
    for _ in range(3):
        watcher.record_sample()
    assert not watcher.has_recent_kill()


@pytest.mark.parametrize("has_oom_kill", [False, True])
@pytest.mark.parametrize("status", [-signal.SIGKILL, -signal.SIGTERM, 1])
def test_killer_is_named_only_with_evidence(tmp_path, status, has_oom_kill):
    RankFiles(tmp_path, 0).stack.touch()
    rank_exit = RankExit(status, (), "", (), 1_500_000_000, has_oom_kill, 2_000_000_000)
    text = describe_death(tmp_path, 0, rank_exit, "").traceback
    is_killed = status == -signal.SIGKILL
    assert ("out-of-memory killer" in text) == (is_killed and has_oom_kill)
    assert ("1.50 GB" in text and "2.0 GB" in text) == is_killed
