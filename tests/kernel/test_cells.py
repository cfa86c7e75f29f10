"""The features of an ordinary cell also work in a distributed cell."""

import os
import re
import sys
import time
from pathlib import Path

import nbformat
import pexpect
import pytest
from nbclient import NotebookClient
from support import split_lines_by_rank, wait_until

WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(scope="module", autouse=True)
def _start_cluster(kernel):
    kernel.run_checked("%distributed start -n 2")


def repeat_for_both_ranks(*lines):
    return {rank: list(lines) for rank in range(2)}


def test_python_c_and_subprocess_output_is_forwarded(kernel):
    reply = kernel.run_checked("""
        %%distributed
        import ctypes, logging, warnings
        warnings.warn("a warning")
        logging.error("a record")
        libc = ctypes.CDLL(None); libc.puts(b"from C")
        !echo from a shell
        %time x = 1
    """)
    for lines in map("\n".join, (split_lines_by_rank(reply.text)[rank] for rank in range(2))):
        for expected_text in "a warning", "a record", "from C", "from a shell", "Wall time":
            assert expected_text in lines


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_each_rank_has_one_updating_progress_bar(kernel, module):
    def release_ranks(reply):
        if reply.displays and reply.displays[0].count("1/2") == 2:
            (kernel.directory / module).touch()

    reply = kernel.run_checked(
        f"""
        %%distributed
        import os, time
        from {module} import tqdm
        for step in tqdm(range(2), mininterval=0):
            while step and not os.path.exists("{module}"): time.sleep(0.01)
        """,
        on_message=release_ranks,
    )
    [bars] = reply.displays
    assert re.fullmatch(r"\[0\] 100%.*2/2.*\n\[1\] 100%.*2/2.*", bars)
    assert reply.text == ""


def test_display_updates_are_per_rank_and_rate_limited(kernel):
    reply = kernel.run_checked("""
        %%distributed
        from IPython.display import clear_output
        clear_output(wait=True)
        handle = display("first", display_id=True)
        for step in range(3000): handle.update(step + nbdist.rank())
    """)
    assert sorted(reply.displays) == ["[0] 2999", "[1] 3000"]
    assert reply.get_contents("clear_output")
    assert len(reply.messages) < 200


@pytest.mark.parametrize(
    "statement",
    [pytest.param("print(i, flush=True)", marks=pytest.mark.slow), "display(HTML(str(i)))"],
)
def test_excess_output_is_truncated_and_logged(kernel, statement):
    count = 200_000 if "print" in statement else 2000
    reply = kernel.run_checked(
        f"%%distributed\nfrom IPython.display import HTML\nfor i in range({count}): {statement}"
    )
    [tail] = [text for text in reply.displays if "All output is in" in text]
    assert len(reply.messages) < 1500
    assert len(reply.text + tail) < 350_000
    if "print" in statement:
        log = Path(re.search("All output is in (.*)", tail)[1]).read_text()
        assert split_lines_by_rank(log) == repeat_for_both_ranks(*map(str, range(count)))
        assert [lines[-1] for lines in split_lines_by_rank(tail).values()] == ["199999"] * 2


def test_autoreload_works_on_ranks(kernel):
    module = kernel.directory / "edited.py"
    module.write_text("def f(): return 1")
    kernel.run_checked("%%distributed\n%load_ext autoreload\n%autoreload 2\nfrom edited import f")
    module.write_text("def f(): return 200")
    os.utime(module, (time.time() + 5,) * 2)
    reply = kernel.run_checked("%%distributed\nf()")
    assert split_lines_by_rank(reply.text) == repeat_for_both_ranks("200")
    kernel.run_checked("%%distributed\n%autoreload 0")


def test_top_level_await_returns_raises_and_is_interruptible(kernel):
    kernel.run_checked(
        "%%distributed\nimport asyncio\ntask = asyncio.create_task(asyncio.sleep(0.1, 21))"
    )
    reply = kernel.run_checked("%%distributed\nnbdist.allreduce(await task)")
    assert split_lines_by_rank(reply.text) == repeat_for_both_ranks("42")
    assert "ZeroDivisionError" in kernel.run("%%distributed\nawait task / 0").traceback
    kernel.run_checked("%%distributed\nimport time\nasync def call_in_task(f, *args): f(*args)")
    for exit_statement in "await task; exit()", "await asyncio.gather(call_in_task(exit))":
        assert "SystemExit" in kernel.run(f"%%distributed\n{exit_statement}").traceback
    for blocking_call in (
        "await asyncio.sleep(99)",
        "await asyncio.gather(call_in_task(time.sleep, 99))",
    ):
        reply = kernel.interrupt_on_output(
            "now", f"%%distributed\nnbdist.barrier(); print('now'); {blocking_call}"
        )
        assert (reply.error, "still running" in reply.traceback) == ("Interrupt", False)
        kernel.assert_healthy()


def test_syntax_error_is_reported_once_and_input_is_rejected(kernel):
    assert kernel.run("%%distributed\ndef f(:").traceback.count("def f(:") == 1
    assert "a rank has no keyboard" in kernel.run("%%distributed\ninput('?')").traceback


@pytest.mark.parametrize("ranks", ["0, 1", "0 - 1", "[0,1]", "all", "0..1", "1 0"])
def test_ranks_option_accepts_alternative_formats(kernel, ranks):
    reply = kernel.run_checked(f"%%distributed --ranks {ranks}\n7")
    assert split_lines_by_rank(reply.text) == repeat_for_both_ranks("7")


def test_name_error_suggests_push_or_pull(kernel):
    kernel.run_checked("kernel_variable = 1")
    assert (
        "`%distributed push kernel_variable`"
        in kernel.run("%%distributed\nkernel_variable").traceback
    )
    kernel.run_checked("%%distributed\nrank_variable = 1")
    assert "`%distributed pull rank_variable" in kernel.run("rank_variable").text
    assert "%distributed pu" not in str(kernel.run("undefined_variable").messages)
    assert "%distributed pu" not in kernel.run("%%distributed\nundefined_variable").traceback


def get_completions(kernel, code):
    content = kernel.client.complete(code, reply=True, timeout=20)["content"]
    return [code[: content["cursor_start"]] + match for match in content["matches"]]


def test_completion_and_help_use_rank_variables(kernel):
    kernel.run_checked(
        "%%distributed\nclass Remote:\n    'Rank docstring.'\n    attribute = 1\nremote = Remote()"
    )
    for start, end in ("x = remot", "e"), ("if 1:\n    remote.attr", "ibute"):
        assert get_completions(kernel, f"%%distributed --no-plot\n{start}") == [
            f"%%distributed --no-plot\n{start}{end}"
        ]
    assert get_completions(kernel, "remot") == []
    reply = kernel.client.inspect("%%distributed\nremote", reply=True, timeout=20)
    assert "Rank docstring." in reply["content"]["data"]["text/plain"]
    assert "Rank docstring." in kernel.run_checked("%%distributed\nremote?").text


def test_help_page_and_status_table_contents(kernel):
    reply = kernel.client.inspect("%distributed", reply=True, timeout=20)
    help_text = reply["content"]["data"]["text/plain"]
    assert all(term in help_text for term in ("--background", "--mpi-args", "%%local", "allreduce"))
    table = kernel.run_checked("%distributed status").text
    assert re.search(
        r"rank +host +pid +device +threads +memory +state\n0 +\S+ +\d+ +cpu +\d+ +\d+ MB +idle",
        table,
    )
    assert re.search("MPI: MPICH .*\nTransport: shared memory", table)


def test_auto_mode_routes_user_cells_to_ranks(kernel):
    kernel.run_checked("location = 'kernel'\n%distributed auto ON")
    try:
        kernel.run_checked("location = nbdist.rank()")
        assert split_lines_by_rank(kernel.run_checked("%%time\nprint(location)").text)[1][0] == "1"
        assert kernel.run_checked("%%local\n%%time\nprint(location)").text.startswith("kernel\n")
        assert "line 2" in kernel.run("x = 1\n1 / 0").traceback
        assert kernel.run("%%local\n1 / 0").error == "ZeroDivisionError"
        assert get_completions(kernel, "location.bit_l") == ["location.bit_length"]
        kernel.client.execute("location = 'front end'", silent=True, reply=True, timeout=20)
    finally:
        kernel.run_checked("%distributed auto off")
    assert kernel.evaluate_expression("location") == "front end"


def test_debugger_opens_on_the_failed_rank(kernel):
    kernel.run_checked("%%distributed\n1")
    assert "did not fail" in kernel.run("%distributed debug").traceback
    kernel.run("""
        %%distributed
        def inner(secret): return 1 / (1 - nbdist.rank())
        def outer(other): return inner(other * 2)
        outer(21); nbdist.barrier()
    """)
    commands, texts = iter(["p secret", "up", "other + 1", "nonsense(", "q"]), []
    kernel.client.execute_interactive(
        "%distributed debug",
        stdin_hook=lambda _: kernel.client.input(next(commands)),
        output_hook=lambda message: texts.append(message["content"].get("text", "")),
        timeout=30,
    )
    lines = split_lines_by_rank("".join(texts))
    assert (lines.keys(), {"42", "22"} <= set(lines[1]), list(commands)) == ({1}, True, [])
    kernel.assert_healthy()


# Runs until the file named by `format` exists.
BACKGROUND_CELL = """%%distributed --background --pull total@0
import os, time
print("begun")
while not nbdist.allreduce(os.path.exists("{}")):
    nbdist.log(x=1); time.sleep(0.02)
total = 42
print("ended")"""


def test_background_cell_keeps_its_output_and_frees_the_kernel(kernel):
    kernel.run_checked("%%distributed\nrank_number = 1")
    assert get_completions(kernel, "%%distributed\nrank_number.bit_l") != []
    start_reply = kernel.run_checked(BACKGROUND_CELL.format("go"))
    request_id = start_reply.messages[0]["parent_header"]["msg_id"]
    assert "a background cell is still running" in kernel.run("%%distributed\n1").traceback
    assert "busy" in kernel.run_checked("%distributed status").text
    wait_until(lambda: "Cell In" in kernel.run_checked("%distributed stacks").text)
    assert get_completions(kernel, "%%distributed\nrank_number.bit_l") == []
    (kernel.directory / "go").touch()
    message = kernel.client.get_iopub_msg(timeout=20)
    while "ended" not in message["content"].get("text", ""):
        message = kernel.client.get_iopub_msg(timeout=20)
    assert message["parent_header"]["msg_id"] == request_id
    assert kernel.run_checked("%distributed wait").text == ""
    assert kernel.evaluate_expression("total") == "42"


@pytest.mark.parametrize(
    "stop_method", ["%distributed interrupt", "stop button", "kernel interrupt"]
)
def test_background_cell_is_interruptible(kernel, stop_method):
    start_reply = kernel.run_checked(BACKGROUND_CELL.format("never"))
    wait_until(lambda: "Cell In" in kernel.run_checked("%distributed stacks").text)
    if stop_method == "stop button":
        [view] = [
            content["data"][WIDGET_MIME_TYPE]
            for content in start_reply.get_contents("display_data")[1:2]
        ]
        click = {
            "comm_id": view["model_id"],
            "data": {"method": "custom", "content": {"event": "click"}},
        }
        kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))
    if stop_method == "kernel interrupt":
        stop_code = "import os, threading; threading.Timer(1, os.kill, [os.getpid(), 2]).start()\n"
    else:
        stop_code = f"{stop_method}\n" * stop_method.startswith("%")
    assert kernel.run(f"{stop_code}%distributed wait").error == "Interrupt"
    kernel.assert_healthy()


def test_nbclient_shows_background_output_in_the_waiting_cell():
    sources = [
        "%load_ext nbdist",
        BACKGROUND_CELL.format("."),
        "%distributed wait\nassert total == 42",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook).execute()
    text = "".join(output.get("text", "") for output in notebook.cells[2].outputs)
    assert split_lines_by_rank(text)[1] == ["begun", "ended"]


@pytest.mark.slow
def test_nbclient_clears_output_per_rank_and_keeps_background_errors():
    clearing_cell = """%%distributed
from IPython.display import clear_output
for step in range(3 + 2000 * nbdist.rank()):
    clear_output(wait=True); print("step", step)"""
    sources = [
        "%load_ext nbdist\n%distributed start -n 2",
        clearing_cell,
        "%%distributed\nprint('noise'); clear_output()",
        "%%distributed --background\n1 / 0",
        "nbdist.current_cluster()._ranks.background_jobs[0].wait_until_finished(timeout=20)",
        "%%distributed\npass",
        "%distributed wait",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook).execute()
    texts = ["".join(output.get("text", "") for output in cell.outputs) for cell in notebook.cells]
    assert (split_lines_by_rank(texts[1]), texts[2]) == ({0: ["step 2"], 1: ["step 2002"]}, "")
    assert "ZeroDivisionError" in texts[5]


def test_magics_work_in_terminal_ipython(tmp_path):
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--ext", "nbdist"]
    with pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8") as terminal:
        for line, expected_pattern in [
            ("%distributed start -n 2", "Started"),
            ("%distributed auto on", "on the ranks"),
            (
                "import tqdm, time; [time.sleep(0.3) for _ in tqdm.trange(3)]",
                r"\x1b\[2A(?s:.*)\[1\] 100%",
            ),
            ("nbdist.log(x=6 * 7)", r"x: \[0\] 42"),
            ("y = 5 * 11; 1 / 0", "CellError"),
            ("%distributed debug", "ipdb"),
            ("y", r"\[0\] 55"),
            ("q", "In "),
            ("exit", pexpect.EOF),
        ]:
            terminal.sendline(line)
            terminal.expect(expected_pattern)
    assert terminal.exitstatus == 0
