"""Where a cell's text, progress bars and displays appear, and how much of them."""

import re
from pathlib import Path

import pytest
from support import split_lines_by_rank

BAR_OPTIONS = 'mininterval=0, bar_format="{desc} {n}"'


@pytest.fixture(scope="module", autouse=True)
def _start_cluster(kernel):
    kernel.run_checked("%distributed start -n 2")
    kernel.run_checked("""
        %%distributed
        import os, sys, time
        from IPython.display import HTML, clear_output
        from tqdm.auto import tqdm
    """)


def render_cell(reply):
    """Returns the text that a front end shows after applying the messages of `reply`."""
    outputs = {}
    for index, message in enumerate(reply.messages):
        content = message["content"]
        key = (content.get("transient") or {}).get("display_id") or index
        if message["msg_type"] == "clear_output":
            outputs.clear()
        elif message["msg_type"] == "stream":
            outputs[key] = content["text"]
        elif message["msg_type"] == "display_data" or key in outputs:
            outputs[key] = content["data"].get("text/html") or content["data"]["text/plain"]
    return "\n".join(text.rstrip("\n") for text in outputs.values() if text)


def assert_both_ranks_show(reply, expected_lines):
    assert split_lines_by_rank(render_cell(reply)) == dict.fromkeys(range(2), expected_lines)


@pytest.mark.parametrize("leave", [False, True])
@pytest.mark.parametrize(
    "statement", ["print(text)", "print(text, file=sys.stderr)", "tqdm.write(text)"]
)
def test_nested_bars_stay_where_they_were_created(kernel, statement, leave):
    reply = kernel.run_checked(f"""
        %%distributed
        print("heading")
        for epoch in tqdm(range(2), "outer", {BAR_OPTIONS}):
            for step in tqdm(range(3), "inner", leave={leave}, {BAR_OPTIONS}):
                time.sleep(0.2 * (epoch == step == 0))  # so that a bar is drawn while it is open
            text = f"epoch {{epoch}}"
            {statement}
    """)
    inner = ["inner 3"] * leave
    assert_both_ranks_show(reply, ["heading", "outer 2", *inner, "epoch 0", *inner, "epoch 1"])


@pytest.mark.parametrize(
    "statement",
    [
        f"list(tqdm(range(2), name, {BAR_OPTIONS}))",
        r"print(f'\r{name} 1', end='', flush=True); print(f'\r{name} 2')",
        r"""os.system(f"printf '\r{name} 1\r{name} 2\n' >&2")""",
    ],
)
def test_bars_stay_under_their_headings(kernel, statement):
    reply = kernel.run_checked(f"%%distributed\nfor name in 'abc':\n print(name); {statement}")
    assert_both_ranks_show(reply, ["a", "a 2", "b", "b 2", "c", "c 2"])


def test_open_bar_survives_clear_output(kernel):
    reply = kernel.run_checked(f"""
        %%distributed
        clear_output()
        for step in tqdm(range(3), "bar", {BAR_OPTIONS}):
            clear_output(wait=True); print(step)
    """)
    assert_both_ranks_show(reply, ["2", "bar 3"])


def test_bar_of_earlier_cell_closes_without_output(kernel):
    kernel.run_checked("%%distributed\nbar = tqdm(total=2)")
    assert render_cell(kernel.run_checked("%%distributed\nbar.close()")) == ""


def test_many_bars_are_limited(kernel):
    reply = kernel.run_checked(f"""
        %%distributed --ranks 0
        for index in range(3000): print(index); list(tqdm(range(1), "bar", {BAR_OPTIONS}))
    """)
    assert len(reply.messages) < 3000
    assert render_cell(reply).endswith("[0] 2999\n[0] bar 1")


def test_bars_do_not_count_as_displays(kernel):
    reply = kernel.run_checked("""
        %%distributed --ranks 0
        for index in range(510): tqdm(total=1).close(); print(index)
        HTML("<p>last")
    """)
    assert render_cell(reply).endswith("<p>last")


def test_stdout_and_stderr_keep_their_order(kernel):
    reply = kernel.run_checked("""
        %%distributed
        for index in range(100): print(index, file=sys.stderr if index % 3 else sys.stdout)
        print("partial", end=""); print("error", file=sys.stderr)
        os.system("echo shell"); print("last", file=sys.stderr)
    """)
    assert_both_ranks_show(reply, [*map(str, range(100)), "partial", "error", "shell", "last"])


@pytest.mark.parametrize("statement", ["display(value); nbdist.barrier()", "value"])
def test_displays_come_in_rank_order(kernel, statement):
    reply = kernel.run_checked(f"""
        %%distributed
        value = HTML(f"<p>{{nbdist.rank()}}")
        time.sleep(0.6 * (nbdist.rank() == 0))
        {statement}
    """)
    assert render_cell(reply).split() == ["[0]", "<p>0", "[1]", "<p>1"]


@pytest.mark.parametrize(
    "statement",
    [
        "display(HTML(text))",
        "display({'text/plain': text}, raw=True, display_id=True)",
        "display('', display_id=True).update(HTML(text))",
    ],
)
def test_oversized_display_is_saved_to_a_file(kernel, statement):
    reply = kernel.run_checked(f"%%distributed --ranks 0\ntext = 'x' * 6_000_000\n{statement}")
    assert len(str(reply.messages)) < 20_000
    path = re.search("It is in (.*)", render_cell(reply))[1]
    assert Path(path).read_text() == "x" * 6_000_000


@pytest.mark.parametrize("unit", ["x", r"x\n"])
def test_oversized_exception_is_truncated(kernel, unit):
    reply = kernel.run(f"%%distributed\nraise ValueError(f'{{nbdist.rank()}}' + '{unit}' * 10**6)")
    assert len(reply.traceback) < 250_000
    assert reply.traceback.count("----> 2 raise ValueError") == 2
    assert (
        int(kernel.evaluate_expression("len(__import__('sys').last_exc.failures[1].message)"))
        > 10**6
    )


def test_interrupt_shows_a_few_lines_of_user_code(kernel):
    code = """
        %%distributed --ranks 0
        import subprocess
        def recurse(depth):
            if depth: recurse(depth - 1)
            print("ready"); subprocess.run(["sleep", "99"])
        recurse(30)
    """
    lines = kernel.interrupt_on_output("ready", code).traceback.splitlines()
    assert (lines[0], lines[-1], len(lines)) == ("Interrupted rank 0 at:", "KeyboardInterrupt", 7)
    assert "line 5, in recurse" in lines[-2]


def test_interrupt_in_kernel_shows_no_frames(kernel):
    kernel.run_checked("""
        import time
        class SlowToPickle:
            def __reduce__(self): print("ready", flush=True); time.sleep(99)
        slow = SlowToPickle()
    """)
    reply = kernel.interrupt_on_output("ready", "%distributed push slow")
    assert reply.traceback == "KeyboardInterrupt"


def test_chained_exception_shows_no_internal_frames(kernel):
    code = "%%distributed\ntry: nbdist.allreduce(1, op='typo')\nfinally: 1 / 0"
    traceback = kernel.run(code).traceback
    assert "During handling" in traceback
    assert "nbdist/collectives" not in traceback
