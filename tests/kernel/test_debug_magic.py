"""`%debug`, `%pdb` and `breakpoint()` through a real kernel's stdin channel."""

import textwrap

from support import Reply

FAILING_CELL = """%%distributed
def divide(secret): return 1 / (1 - nbdist.rank())
divide(secret=4321)
"""


def run_with_commands(kernel, code, *commands, **options):
    """Returns the reply and the prompts. The command None interrupts the kernel."""
    reply, shown_prompts, remaining = Reply(), [], iter(commands)

    def answer_prompt(message):
        shown_prompts.append(message["content"]["prompt"])
        if (command := next(remaining)) is None:
            kernel.manager.interrupt_kernel()
        else:
            kernel.client.input(command)

    execute_reply = kernel.client.execute_interactive(
        textwrap.dedent(code),
        stdin_hook=answer_prompt,
        output_hook=reply.messages.append,
        timeout=50,
        stop_on_error=False,
        **options,
    )
    reply.error = execute_reply["content"].get("ename")
    return reply, shown_prompts


def assert_debugs_rank(kernel, code="%debug"):
    reply, shown_prompts = run_with_commands(kernel, code, "p secret + 1", "q")
    assert (shown_prompts, "[1] 4322" in reply.text) == (["[1] ipdb> "] * 2, True)


def test_debug_opens_where_the_latest_error_occurred(kernel):
    assert "`%debug` opens a debugger on rank 1" in kernel.run(FAILING_CELL).traceback
    kernel.run_checked("%%distributed\nprint(divide)")
    assert run_with_commands(kernel, "%debug", None)[0].error is None
    assert_debugs_rank(kernel)
    kernel.run("(lambda secret: 1 / 0)(8765)")
    reply, shown_prompts = run_with_commands(kernel, "%debug", "p secret + 1", "q")
    assert (shown_prompts, "8766" in reply.text) == (["ipdb> "] * 2, True)


def test_pdb_on_opens_on_the_failed_rank_in_auto_mode(kernel):
    kernel.run_checked("%distributed auto on")
    try:
        kernel.run_checked("%pdb on")
        assert_debugs_rank(kernel, FAILING_CELL.removeprefix("%%distributed\n"))
        assert_debugs_rank(kernel)
    finally:
        kernel.run_checked("%pdb off")
        kernel.run_checked("%distributed auto off")


def test_debug_opens_on_the_failure_of_a_background_cell(kernel):
    kernel.run_checked(FAILING_CELL.replace("%%distributed", "%%distributed --background"))
    kernel.run_checked("nbdist.current_cluster()._ranks.background_jobs[0].wait_until_finished(40)")
    assert_debugs_rank(kernel)


def test_debug_after_a_rank_exit_opens_no_debugger(private_kernel):
    private_kernel.run("%%distributed\nimport os; os._exit(3)")
    reply, shown_prompts = run_with_commands(private_kernel, "%debug", "q")
    assert (shown_prompts, "no rank has the frames" in reply.text) == ([], True)


def test_stop_at_a_breakpoint_ends_the_cell(kernel):
    reply, _ = run_with_commands(kernel, "%%distributed\nbreakpoint()\nnbdist.barrier()", None)
    assert "Interrupt" in reply.error
    kernel.assert_healthy()


def test_breakpoint_without_stdin_fails_with_cause(kernel):
    reply, _ = run_with_commands(kernel, "%%distributed\nbreakpoint()", allow_stdin=False)
    assert "this client accepts no input" in reply.traceback
    kernel.assert_healthy()
