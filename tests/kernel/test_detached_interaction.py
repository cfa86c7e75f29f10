"""Stop, the debugger, completion and reloads reach a detached cluster from a real kernel."""

import pytest
from support import split_lines_by_rank
from test_debug_magic import run_with_commands

pytestmark = [pytest.mark.usefixtures("cluster_registry"), pytest.mark.slow]

STUBBORN_CELL = """
%%distributed
import time
try:
    print("first", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    print("second", flush=True)
    time.sleep(60)
"""


def test_interactive_features_work_through_the_supervisor_process(private_kernel):
    kernel = private_kernel
    kernel.run_checked("%distributed start -n 1 --name interactive --detach")

    pending_texts = ["second", "first"]

    def interrupt_on_next_text(reply):
        if pending_texts and pending_texts[-1] in reply.text:
            pending_texts.pop()
            kernel.manager.interrupt_kernel()

    reply = kernel.run(STUBBORN_CELL, on_message=interrupt_on_next_text)
    assert "Interrupted rank 0 at" in reply.traceback
    assert "still running" not in reply.traceback

    reply = kernel.run("%%distributed\nrank_secret = 41\n1 / 0")
    assert "`%debug` opens a debugger on rank 0" in reply.traceback
    reply, prompts = run_with_commands(kernel, "%debug", "p rank_secret + 1", None)
    assert (prompts, "[0] 42" in reply.text) == (["[0] ipdb> "] * 2, True)
    completions = kernel.client.complete("%%distributed\nrank_sec", reply=True, timeout=20)
    assert completions["content"]["matches"] == ["rank_secret"]

    module_path = kernel.directory / "edited.py"
    module_path.write_text("value = 1")
    kernel.run_checked("import edited, importlib")
    kernel.run_checked("%%distributed\nimport edited")
    module_path.write_text("value = 222")
    kernel.run_checked("importlib.reload(edited)")
    assert split_lines_by_rank(kernel.run_checked("%%distributed\nedited.value").text) == {
        0: ["222"]
    }
