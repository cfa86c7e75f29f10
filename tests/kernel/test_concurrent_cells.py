"""Several background cells and a foreground cell at once, in a kernel."""

import pytest

LOOP = """import itertools, time
for step in itertools.count():
    nbdist.log(loss=(1 + nbdist.rank()) / (1 + step)); time.sleep(0.1)
    if step == 5: print("looping on", nbdist.rank())"""


@pytest.mark.slow
def test_kernel_interrupt_reaches_only_the_foreground_cell(private_kernel):
    kernel = private_kernel
    kernel.run_checked("%distributed start -n 3\nx = [1, 2]")
    for rank in 0, 1:
        kernel.run_checked(f"%%distributed --ranks {rank} --background\n{LOOP}")
    reply = kernel.interrupt_on_output("looping on 2", f"%%distributed --ranks 2\n{LOOP}")
    assert reply.error == "Interrupt"
    for command in "push", "scatter", "gather", "pull":
        kernel.run_checked(f"%distributed {command} x --ranks 2")
    assert kernel.evaluate_expression("x") == "[[1, 2]]"
    states = "[status.state for status in nbdist.current_cluster().status()]"
    assert kernel.evaluate_expression(states) == "['busy', 'busy', 'idle']"
    reply = kernel.run("%distributed interrupt --ranks 1, 2\n%distributed wait --ranks 1")
    assert reply.error == "Interrupt"
    assert kernel.evaluate_expression(states) == "['busy', 'idle', 'idle']"
    assert kernel.run("%distributed interrupt\n%distributed wait").error == "Interrupt"
    kernel.assert_healthy(3)
