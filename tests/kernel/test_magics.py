"""The options and subcommands of the magics, in a real kernel."""

import base64

import pytest
from support import split_lines_by_rank


@pytest.fixture(scope="module", autouse=True)
def _start_cluster(kernel):
    assert "Started 2 ranks" in kernel.run_checked("%distributed start -n 2").text


def test_first_cell_starts_a_cluster_and_stop_ends_it(private_kernel):
    assert "No cluster" in private_kernel.run_checked("%distributed status").text
    reply = private_kernel.run_checked("%%distributed\nprint('hello')")
    assert split_lines_by_rank(reply.text)[1] == ["hello"]
    assert private_kernel.run_checked("%distributed status").text.count("idle") >= 2
    assert "Stopped" in private_kernel.run_checked("%distributed stop").text
    assert private_kernel.process.children() == []
    assert (
        private_kernel.evaluate_expression("'mpi4py.MPI' in __import__('sys').modules") == "False"
    )


def test_second_start_keeps_rank_variables(kernel):
    kernel.run_checked("%%distributed\nkept = 1")
    assert "Already running" in kernel.run_checked("%distributed start -n 2").text
    assert "%distributed stop" in kernel.run("%distributed start -n 3").text
    kernel.run_checked("%%distributed\nkept")


@pytest.mark.parametrize("names", ["a b", "a,b", " a , b  # both"])
def test_push_and_pull_copy_variables(kernel, names):
    kernel.run_checked(f"a, b = 1, 10\n%distributed push {names}")
    kernel.run_checked("%%distributed\na, b = a + nbdist.rank(), b + nbdist.rank()")
    kernel.run_checked(f"%distributed pull {names}")
    assert kernel.evaluate_expression("a, b") == "[1, 2] [10, 11]"
    kernel.run_checked("%distributed pull a@0 b --rank 1")
    assert kernel.evaluate_expression("a, b") == "1 11"


def test_cell_options_are_applied(kernel):
    kernel.run_checked("a = 5")
    reply = kernel.run_checked("""
        %%distributed --ranks 1 --push a --pull b, c@1 --name "my #1"#2 --no-plot
        b = c = a + nbdist.rank()
        nbdist.log(b=b)
    """)
    assert reply.get_contents("display_data", "stream") == []
    assert kernel.evaluate_expression("b, c, nbdist.last_run().name") == "[6] 6 my #1#2"


@pytest.mark.parametrize(
    ("code", "expected_text"),
    [
        ("%distributed", "required"),
        ("%distributed begin", "invalid choice"),
        ("%distributed start -n two", "invalid int"),
        ("%distributed push nothing", "'nothing' is not defined in the kernel"),
        ("%distributed pull a --rank 2", "no rank 2"),
        ("%distributed pull a@0 a@1", "'a' is pulled twice"),
        ("%distributed pull a.b", "not a variable's name"),
        ("%%distributed --ranks 7\n1", "from 0 to 1, like 0,2-3\nusage: %%distributed"),
        ("%distributed auto maybe", "invalid choice"),
        ("%%distributed --name 'x\n1", "quotation"),
    ],
)
def test_invalid_arguments_raise_usage_error_without_traceback(kernel, code, expected_text):
    reply = kernel.run(code)
    assert (reply.error, reply.traceback) == ("UsageError", "")
    assert expected_text in reply.text


def test_collective_in_kernel_suggests_the_cell_magic(kernel):
    assert "Put %%distributed on the first line" in kernel.run("nbdist.allreduce(1)").traceback


def test_traceback_shows_rank_and_cell_lines(kernel):
    reply = kernel.run("""
        %%distributed
        def fail():
            raise ValueError("boom")
        if nbdist.rank() == 1:
            fail()
        nbdist.barrier()
    """)
    number = reply.get_contents("execute_input")[0]["execution_count"]
    assert reply.error == "CellError"
    assert reply.traceback.startswith("On rank 1:")
    assert f"Cell In[{number}], line 5" in reply.traceback
    assert '--> 3     raise ValueError("boom")' in reply.traceback
    assert "Released rank 0. PeerError: barrier at line 6" in reply.traceback
    assert ".py" not in reply.traceback
    kernel.assert_healthy()


def test_traceback_of_pushed_or_pulled_code_shows_its_cell(kernel):
    def get_cell_number(reply):
        return reply.get_contents("execute_input")[0]["execution_count"]

    kernel_cell = kernel.run_checked(
        "class KernelClass:\n    def f(self): return [1 / x for x in (0,)]"
    )
    rank_cell = kernel.run_checked(
        "%%distributed --push KernelClass --pull invert@0\ndef invert(x): return 2 / x"
    )
    for code, cell, line in [
        ("%%distributed\nKernelClass().f()", kernel_cell, "return [1 / x"),
        ("invert(0)", rank_cell, "return 2 / x"),
    ]:
        traceback = kernel.run(code).traceback
        assert f"Cell In[{get_cell_number(cell)}], line 2" in traceback
        assert line in traceback


def test_partial_line_is_shown_while_the_cell_runs(kernel):
    def release_ranks(reply):
        if reply.displays == ["[0] waiting\n[1] waiting"]:
            (kernel.directory / "seen").touch()

    code = """
        %%distributed
        import os, time
        print("waiting", end="")
        while not os.path.exists("seen"): time.sleep(0.01)
    """
    kernel.run_checked(code, on_message=release_ranks)


def test_matplotlib_figure_from_a_rank_is_displayed(kernel):
    reply = kernel.run_checked(
        "%%distributed --ranks 1\nimport matplotlib.pyplot as plt\nplt.plot([1]);"
    )
    [display] = reply.get_contents("display_data")
    assert "image/png" in display["data"]
    assert reply.text == "[1]\n"


def test_live_plot_sends_frames_and_ends_with_a_png(kernel):
    def release_ranks(reply):
        if "'kind': 'tail'" in str(reply.get_contents("comm_msg")):
            (kernel.directory / "moved").touch()

    code = """
        %%distributed
        import os, random, time
        while not os.path.exists("moved"):
            nbdist.log(loss=random.random())
            time.sleep(0.01)
    """
    reply = kernel.run_checked(code, on_message=release_ranks)
    _, widget, fallback, ranks = reply.get_contents("display_data")
    updates = reply.get_contents("update_display_data")
    final = [update for update in updates if update["transient"] == fallback["transient"]][-1]
    assert "application/vnd.jupyter.widget-view+json" in widget["data"]
    assert base64.b64decode(final["data"]["image/png"]).startswith(b"\x89PNG")
    assert "computing" in ranks["data"]["text/html"]


def test_each_kernel_cell_that_logs_creates_a_run(kernel):
    [display] = kernel.run_checked("nbdist.log(local=1)").get_contents("display_data")
    assert "local: [0] 1" in display["data"]["text/plain"]
    kernel.run("nbdist.log(local=2); 1 / 0")
    statuses_and_sources = kernel.evaluate_expression(
        "[(run.status, run.source) for run in nbdist.runs()[-2:]]"
    )
    assert (
        statuses_and_sources
        == "[('finished', 'nbdist.log(local=1)'), ('failed', 'nbdist.log(local=2); 1 / 0')]"
    )


def test_points_logged_before_an_interrupt_are_kept(kernel):
    code = """
        %%distributed
        import time
        for i in range(999): nbdist.log(i=i)
        nbdist.barrier(); print("now"); time.sleep(30)
    """
    assert kernel.interrupt_on_output("now", code).error == "Interrupt"
    assert (
        kernel.evaluate_expression("(run := nbdist.last_run()).status, run.latest('i')")
        == "interrupted {0: 998.0, 1: 998.0}"
    )


def test_dashboard_publishes_a_static_fallback(kernel):
    kernel.run_checked("%%distributed --name shown\nnbdist.log(x=1)")
    reply = kernel.run_checked("""
        %distributed dashboard
        import gc  # closing renders the image now, instead of after the first chart
        [item.close() for item in gc.get_objects() if type(item).__name__ == "Dashboard"];""")
    _, widget, _ = (content["data"] for content in reply.get_contents("display_data"))
    fallback = reply.get_contents("update_display_data")[0]["data"]
    assert "application/vnd.jupyter.widget-view+json" in widget
    assert all(part in fallback["text/html"] for part in ("<img", "<table", "shown"))


def test_trace_and_status_report_the_latest_cell(kernel):
    kernel.run_checked("%%distributed\nnbdist.barrier()")
    kernel.run_checked('%distributed trace "my trace.json"')
    assert '"barrier"' in (kernel.directory / "my trace.json").read_text()
    assert "waiting" in kernel.run_checked("%distributed status").text
    assert kernel.run("%distributed trace no/such/directory").error == "UsageError"


def test_scatter_and_gather_split_and_join_variables(kernel):
    kernel.run_checked("first, second = [1, 2, 3], range(2)\n%distributed scatter first, second")
    kernel.run_checked("%%distributed\nfirst = [(nbdist.rank(), x) for x in first]")
    kernel.run_checked("%distributed gather first second")
    assert kernel.evaluate_expression("first, second") == "[(0, 1), (0, 2), (1, 3)] [0, 1]"
