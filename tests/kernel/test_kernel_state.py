"""The ranks follow the kernel's working directory, environment, `sys.path` and reloads."""

import itertools
import os

import pytest

_modification_times = itertools.count(1_000_000_000, 10)


@pytest.fixture(scope="module", autouse=True)
def _start_ranks(kernel):
    kernel.run_checked("import importlib, os, sys\n%distributed start -n 2")
    kernel.run_checked("%%distributed\nimport os, sys")


@pytest.fixture(autouse=True)
def _restore_directory(kernel):
    yield
    kernel.run_checked(f"os.chdir({str(kernel.directory)!r})")


def assert_on_ranks(kernel, expression, expected):
    code = f"nbdist_values = {expression}"
    reply = kernel.run_checked(f"%%distributed --pull nbdist_values\n{code}")
    assert kernel.evaluate_expression("nbdist_values") == repr(expected)
    return reply


def write_module(kernel, name, version):
    path = kernel.directory / f"{name}.py"
    path.write_text(f"calls = []\ndef get_version():\n    return {version}\n")
    os.utime(path, (next(_modification_times),) * 2)


def test_changes_reach_a_rank_that_was_left_out(kernel):
    kernel.run_checked("os.mkdir('project')\n%cd project\n%env KEPT=1\n%env DELETED=1")
    assert_on_ranks(kernel, "os.environ['DELETED']", ["1", "1"])
    kernel.run_checked("del os.environ['DELETED']\n%env KEPT=2\nsys.path.append('/last')")
    kernel.run_checked("%%distributed --ranks 0\npass")
    expression = "os.getcwd()[-7:], os.environ['KEPT'], os.getenv('DELETED'), sys.path[-1]"
    assert_on_ranks(kernel, expression, [("project", "2", None, "/last")] * 2)


def test_values_of_the_rank_and_the_launcher_are_kept(kernel):
    kernel.run_checked("""
        %%distributed --ranks 1
        os.environ["OWN"] = "rank"; sys.path.insert(0, "/rank"); os.chdir("/")
    """)
    kernel.run_checked("%env OTHER=1\n%env RANK=7\nsys.path.insert(0, '/kernel')")
    expression = "os.environ['RANK'], os.getenv('OWN'), sys.path[0], '/rank' in sys.path[:2]"
    expected = [("0", None, "/kernel", False), ("1", "rank", "/kernel", True)]
    assert assert_on_ranks(kernel, expression, expected).text == ""

    kernel.run_checked("%env OWN=kernel\nos.mkdir('next')\n%cd next")
    expression = "os.environ['OWN'], os.path.basename(os.getcwd())"
    reply = assert_on_ranks(kernel, expression, [("kernel", "next"), ("rank", "")])
    assert "own value of OWN" in reply.text
    assert "own working directory" in reply.text
    kernel.run_checked(f"%%distributed\nos.chdir({str(kernel.directory / 'next')!r})")


def test_deleted_working_directory_does_not_fail_jobs(kernel):
    for code, expected_entries in [("os.mkdir('gone')\n%cd gone", []), ("os.rmdir('../gone')", [])]:
        kernel.run_checked(code)
        assert_on_ranks(kernel, "os.listdir()", [expected_entries] * 2)
    directory = kernel.directory / "gone"
    (directory / "new").mkdir(parents=True)
    kernel.run_checked(f"os.chdir({str(directory)!r})")
    assert_on_ranks(kernel, "os.listdir()", [["new"]] * 2)


def test_reload_is_repeated_once_on_each_rank(kernel):
    write_module(kernel, "reloaded", 1)
    kernel.run_checked("%%distributed\nimport reloaded")
    write_module(kernel, "reloaded", 2)
    assert_on_ranks(kernel, "reloaded.get_version()", [1, 1])
    kernel.run_checked("import reloaded\nimportlib.reload(reloaded)\n%cd /")
    kernel.run_checked("%%distributed --ranks 0\nreloaded.calls.append(0)")
    assert_on_ranks(kernel, "reloaded.get_version(), reloaded.calls", [(2, [0]), (2, [])])


def test_import_after_deletion_from_sys_modules_is_repeated(kernel):
    (kernel.directory / "package").mkdir()
    (kernel.directory / "package/__init__.py").write_text("from .inner import calls, get_version")
    write_module(kernel, "package/inner", 1)
    kernel.run_checked("%%distributed\nimport package as alias\nalias.calls.append(0)")
    kernel.run_checked("importlib.util.find_spec('package')\nimport package")
    assert_on_ranks(kernel, "alias.calls", [[0], [0]])
    write_module(kernel, "package/inner", 2)
    kernel.run_checked("del sys.modules['package'], sys.modules['package.inner']\nimport package")
    assert_on_ranks(kernel, "alias.get_version(), alias is sys.modules['package']", [(2, True)] * 2)


def test_failed_reload_fails_one_cell_but_no_pull(kernel):
    write_module(kernel, "failing", 1)
    kernel.run_checked("%%distributed\nimport failing\nvalue = 1")
    (kernel.directory / "failing.py").write_text("import os\nassert 'LOCAL_RANK' not in os.environ")
    kernel.run_checked("import failing\nimportlib.reload(failing)\n%distributed pull value")
    assert "The kernel has reloaded failing" in kernel.run("%%distributed\npass").traceback
    kernel.assert_healthy()


def test_autoreload_covers_modules_that_only_ranks_import(kernel):
    for name in "edited", "skipped":
        write_module(kernel, name, 1)
    kernel.run_checked("""
        %%distributed
        import skipped
        from edited import calls, get_version
        calls.append(nbdist.rank())
    """)
    kernel.run_checked("%load_ext autoreload\n%autoreload 2\n%aimport -skipped")
    for name in "edited", "skipped":
        write_module(kernel, name, 2)
    expression = "get_version(), skipped.get_version(), sys.modules['edited'].calls"
    assert_on_ranks(kernel, expression, [(2, 1, [0]), (2, 1, [1])])

    kernel.run_checked("%autoreload 0")
    kernel.run_checked("%%distributed\npass")
    write_module(kernel, "edited", 3)
    assert_on_ranks(kernel, "get_version()", [2, 2])
    kernel.run_checked("%autoreload --full now")
    assert_on_ranks(kernel, expression, [(3, 1, []), (3, 1, [])])
