"""`%%distributed --max-restarts` in a real kernel."""

import pytest

KILLED_CELL = """%%distributed --max-restarts 1 --push scale --pull total@0
import os
for step in range(3):
    nbdist.log(loss=step)
    total = nbdist.allreduce(scale)
    if step == 1 and nbdist.rank() == 1 and not os.path.exists("killed"):
        os.mkdir("killed")
        os.abort()
"""


@pytest.mark.slow
def test_cell_restarts_and_names_the_cause(private_kernel):
    private_kernel.run_checked("import nbdist; scale = 21\n%distributed start -n 2")
    text = private_kernel.run_checked(KILLED_CELL).text
    assert "Restart 1 of 1: rank 1 was killed by signal 6" in text
    assert "line 8\nNative code aborted" in text
    expression = "total, nbdist.last_run().series('loss')[0].tolist()"
    assert private_kernel.evaluate_expression(expression) == "42 [0, 1, 2]"
    assert private_kernel.run("%%distributed --max-restarts=-1\npass").error == "UsageError"
