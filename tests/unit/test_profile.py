"""`--profile`: the sampled call trees, and their rendering."""

import re
import sys
from html.parser import HTMLParser

import psutil
import pytest
from support import assert_healthy, get_failures, run_script

import nbdist
from nbdist.display.output import observer
from nbdist.display.output.flame_graph import render_profiles
from nbdist.engine.stack_sampler import MAX_DEPTH, MAX_PATH_COUNT, CallTree, StackFrame
from nbdist.protocol.profiles import ProfileNode, RankProfile

STRAGGLER_CELL = """import time
def prepare_batch():
    time.sleep(0.4)
if nbdist.rank() == 1:
    prepare_batch()
nbdist.barrier()
"""


@pytest.fixture
def profiles(monkeypatch):
    """The profiles that were rendered last, by rank."""
    latest = {}

    def record_and_render(profiles, ranks):
        latest.clear()
        latest.update(profiles)
        return render_profiles(profiles, ranks)

    monkeypatch.setattr(observer, "render_profiles", record_and_render)
    return latest


@pytest.fixture
def cluster(two_rank_cluster):
    two_rank_cluster.execute("import nbdist, time")
    return two_rank_cluster.options(profile=True)


def find_longest_path(nodes):
    node = max(nodes, key=lambda node: node.seconds, default=None)
    return [node.label, *find_longest_path(node.children)] if node else []


def test_profile_shows_straggler_and_waiting_rank(cluster, profiles, capsys):
    cluster.execute(STRAGGLER_CELL, cell_number=7)
    assert find_longest_path(profiles[0].roots) == ["nbdist.barrier()", "barrier"]
    assert find_longest_path(profiles[1].roots) == [
        "prepare_batch()",
        "prepare_batch: time.sleep(0.4)",
    ]
    assert max(profiles[0].seconds_by_kind, key=profiles[0].seconds_by_kind.get) == "collective"
    text = capsys.readouterr().out
    assert re.search(r"- +\S+ s +prepare_batch: time.sleep\(0.4\) \(Cell In\[7\], line 3\)", text)
    assert "IPython" not in text

    profiles.clear()
    cluster.push(x=1)
    cluster.options(profile=False).execute("pass")
    assert cluster.pull("x") == [1, 1]
    assert not profiles


def test_code_that_holds_the_gil_is_sampled(cluster, profiles):
    """A sampling thread would see only the line that releases the GIL."""
    code = "for _ in range(100):\n    sum(range(200_000))\n    time.sleep(0)"
    cluster.options(ranks=[1]).execute(code)
    assert list(profiles) == [1]
    assert find_longest_path(profiles[1].roots) == ["sum(range(200_000))"]


def test_failed_interrupted_and_background_jobs_are_profiled(cluster, profiles):
    get_failures(cluster, "time.sleep(0.2)\n1 / 0")
    assert find_longest_path(profiles.pop(0).roots) == ["time.sleep(0.2)"]
    with pytest.raises(nbdist.CellError, match="time"):
        cluster.options(ranks=[0], timeout=0.1).execute("time.sleep(60)")
    assert list(profiles) == [0]
    cluster.execute_in_background("import asyncio\nawait asyncio.sleep(0.2)")
    cluster.wait()
    assert find_longest_path(profiles[1].roots) == ["(await)"]
    cluster = cluster.options(profile=False)
    commands = cluster.run(lambda: [child.cmdline() for child in psutil.Process().children()])
    assert "stack_sampler" not in str(commands)
    assert_healthy(cluster)


@pytest.mark.slow
def test_recursion_is_bounded(cluster, profiles):
    cluster = cluster.options(ranks=[0])
    cluster.execute("def descend(n): return descend(n - 1) if n else time.sleep(0.3)\ndescend(500)")
    assert len(find_longest_path(profiles[0].roots)) == 2
    cluster.execute(
        "def a(n): return b(n) if n else time.sleep(0.3)\nb = lambda n: a(n - 1)\na(99)"
    )
    assert len(find_longest_path(profiles[0].roots)) == MAX_DEPTH


@pytest.mark.slow
def test_detached_cluster_profiles_a_function_and_names_a_dead_rank(profiles, capsys):
    def sleep_or_exit():
        import os
        import time

        time.sleep(0.3)
        if nbdist.rank():
            os._exit(1)

    cluster = nbdist.Cluster(2, name="profiled", detached=True)
    try:
        get_failures(cluster.options(profile=True), sleep_or_exit)
    finally:
        cluster.stop()
    assert find_longest_path(profiles[0].roots) == ["sleep_or_exit: time.sleep(0.3)"]
    assert "No profile from rank 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses prctl")
def test_refused_attachment_names_the_cause():
    result = run_script("""
        import ctypes
        from nbdist.engine.profiler import record_profile
        prctl = ctypes.CDLL(None).prctl
        prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE
        prctl(24, 19, 0, 0, 0)  # PR_CAPBSET_DROP of CAP_SYS_PTRACE, for root
        with record_profile(None):
            print("ran")
    """)
    assert "cannot read this rank's memory" in result.stderr
    assert "ptrace_scope" in result.stderr
    assert "ran" not in result.stdout


def test_call_tree_keeps_a_late_path_when_it_is_full():
    tree, root = CallTree(), StackFrame("user", "cell", 1, "<module>")
    for index in range(3 * MAX_PATH_COUNT):
        tree.add_sample((root, StackFrame("library", "file", 0, str(index))), 1)
        if index >= 2 * MAX_PATH_COUNT:
            tree.add_sample((root, StackFrame("collective", "file", 0, "late")), 1)
    seconds_by_kind, paths = tree.export_paths()
    assert seconds_by_kind == {"library": 3 * MAX_PATH_COUNT, "collective": MAX_PATH_COUNT}
    assert [(path[-1].function, seconds) for path, seconds in paths[:2]] == [
        ("<module>", 4 * MAX_PATH_COUNT),
        ("late", pytest.approx(MAX_PATH_COUNT, rel=0.01)),
    ]
    assert len(tree._seconds_by_path) <= MAX_PATH_COUNT


def test_names_stay_text_and_output_is_bounded():
    name = '"><b>\x1b[31m'
    nodes = [ProfileNode(f"{name}{n}", name, "user", 1 + n / 1000) for n in range(200)]
    profile = RankProfile({"user": sum(node.seconds for node in nodes)}, nodes)
    data = render_profiles(dict.fromkeys(range(128), profile), range(128))
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(data["text/html"])
    assert tags == {"div", "details", "summary"}
    assert len(data["text/html"]) < 1_500_000
    assert "\x1b" not in data["text/plain"]
