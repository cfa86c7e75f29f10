"""Names, the private directory and the supervisor process's lifetime, with a stand-in for ranks."""

import json
import os
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from fake_service import FakeService
from support import filter_alive, wait_until

from nbdist import ClusterError
from nbdist.cli import main
from nbdist.daemon import lifecycle, registry
from nbdist.daemon.launch import start_daemon
from nbdist.daemon.lifecycle import find_entry, list_clusters

pytestmark = pytest.mark.usefixtures("cluster_registry")


def list_child_pids():
    path = Path("children")
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


def start_fake_cluster(name="a", idle_timeout=None):
    """Returns its entry, and its supervisor process followed by that one's child."""
    entry, _ = start_daemon(name, FakeService, idle_timeout)
    return entry, [psutil.Process(pid) for pid in (entry.pid, list_child_pids()[-1])]


def edit_entry(entry, **changes):
    path = entry.directory / "entry.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["", " ", "my run", "../a", "a/b", ".", "-n", "a" * 65])
def test_invalid_name_is_rejected(name):
    with pytest.raises(ValueError, match="name must be 1 to 64 letters"):
        start_daemon(name, FakeService)


@pytest.mark.parametrize("hours", [0, -1, float("nan")])
def test_invalid_idle_timeout_is_rejected(hours):
    with pytest.raises(ValueError, match="idle_timeout must be a positive number"):
        start_daemon("a", FakeService, hours)


def test_directory_is_private_and_per_host(monkeypatch, tmp_path):
    directory = registry.get_registry_directory()
    directory.chmod(0o755)
    assert stat.S_IMODE(registry.get_registry_directory().stat().st_mode) == 0o700
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_DEFAULT_PARENT", tmp_path)
        patch.delenv(registry.DIRECTORY_VARIABLE)
        assert registry.get_registry_directory() == tmp_path / f"nbdist-{os.geteuid()}"
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-host")
        assert registry.get_registry_directory() != directory
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(ClusterError, match=r"another user\. Set NBDIST_CLUSTER_DIRECTORY"):
            list_clusters()
    with monkeypatch.context() as patch:
        patch.setenv(registry.DIRECTORY_VARIABLE, str(tmp_path / ("x" * 100)))
        with pytest.raises(ClusterError, match="exceeds 103 bytes"):
            start_daemon("a", FakeService)


def test_simultaneous_starts_make_one_independent_process(monkeypatch, capsys):
    monkeypatch.setenv("JPY_PARENT_PID", str(os.getpid()))
    monkeypatch.setenv("LARGE", "x" * 200_000)  # beyond the limit of execve
    with open("inherited", "w") as file, ThreadPoolExecutor() as executor:
        os.set_inheritable(file.fileno(), True)
        results = list(executor.map(start_daemon, ["run", " Run ", "RUN"], [FakeService] * 3))
    assert sorted(is_new for _, is_new in results) == [False, False, True]
    [pid], [child_pid] = {entry.pid for entry, _ in results}, list_child_pids()
    supervisor, child = psutil.Process(pid), psutil.Process(child_pid)
    assert supervisor not in psutil.Process().children(recursive=True)
    assert os.getsid(pid) not in (os.getsid(0), pid)  # only a session's leader can get a terminal
    assert not any(file.path.endswith("inherited") for file in supervisor.open_files())
    assert "waiting for nodes 200000 None" in capsys.readouterr().out

    assert find_entry(None).idle_timeout == 24
    assert main(["clusters"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["run", "2", "idle", "none"]
    assert main(["stop", "typo,", "Run"]) == 1
    assert capsys.readouterr() == (
        "Stopped 'run'.\n",
        "nbdist: no cluster is named 'typo' on this host.\nRunning: run.\n",
    )
    wait_until(lambda: not filter_alive([supervisor, child]))
    assert main(["clusters"]) == 0
    assert capsys.readouterr().out == "No detached cluster is running.\n"


def test_failed_or_interrupted_start_leaves_no_process():
    Path("broken").touch()
    with pytest.raises(ClusterError, match=r"^the cluster 'a' did not start: no nodes\.$"):
        start_daemon("a", FakeService)

    def interrupt_pending_start():
        wait_until(lambda: len(list_child_pids()) == 2 and "waiting" in log_path.read_text())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    Path("pending").touch()
    log_path = registry.ClusterEntry("a").log_path
    threading.Thread(target=interrupt_pending_start).start()
    with pytest.raises(KeyboardInterrupt):
        start_daemon("a", FakeService)
    assert not list_clusters()
    assert not any(map(psutil.pid_exists, list_child_pids()))


def test_idle_timeout_spares_jobs_and_clients(capsys):
    Path("busy").touch()
    entry, processes = start_fake_cluster(idle_timeout=1e-9)
    with entry.connect():
        wait_until(lambda: find_entry("a").has_client)
        assert find_entry("a").state == "busy"
        Path("busy").unlink()
        wait_until(lambda: find_entry("a").state == "idle")
    wait_until(lambda: not filter_alive(processes))
    for name in "a", None:
        with pytest.raises(ClusterError, match=r"'a' ended on .* 1e-09 idle hours with no client"):
            find_entry(name)
    assert start_daemon("a", FakeService)[1]
    assert "new cluster, since the cluster 'a' ended on" in capsys.readouterr().err


def test_stale_entry_ends_orphans_but_not_a_reused_pid(monkeypatch, capsys):
    monkeypatch.setattr(lifecycle, "_ORPHAN_TIMEOUT_SECONDS", 0)
    entry, (supervisor, orphan) = start_fake_cluster()
    supervisor.kill()
    wait_until(lambda: not filter_alive([supervisor]))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated:
        edit_entry(entry, pid=unrelated.pid)
        assert main(["stop", "a"]) == 0
        assert unrelated.poll() is None
    assert "its supervisor process died" in capsys.readouterr().out
    assert not filter_alive([orphan])
    assert main(["clusters"]) == 0
    assert "Note" not in capsys.readouterr().out
    (entry.directory / "entry.json").write_text("")  # as after a power failure
    assert main(["clusters"]) == 0
    assert "or the host restarted" in capsys.readouterr().out


def test_hung_cluster_of_another_version_can_be_stopped(monkeypatch, capsys):
    monkeypatch.setattr(lifecycle, "_ORPHAN_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(lifecycle, "_RESPONSE_TIMEOUT_SECONDS", 0.1)
    entry, processes = start_fake_cluster()
    Path("hung").touch()
    wait_until(lambda: not Path("hung").exists())
    edit_entry(entry, version="nbdist 9 on Python 4.0", later_field=1)
    with pytest.raises(ClusterError, match=r"runs nbdist 9 on Python 4\.0.*`nbdist stop a`"):
        start_daemon("a", FakeService)
    assert main(["stop", "a"]) == 0
    assert "Killed 'a'" in capsys.readouterr().out
    assert not filter_alive(processes)


def test_listing_clusters_imports_no_large_library():
    code = "import sys; from nbdist.cli import main; main(['clusters']); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "IPython", "zmq", "mpi4py"}.intersection(module_names)
