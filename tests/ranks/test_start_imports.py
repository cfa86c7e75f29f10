"""What a rank imports at its start, and how it imports torch later."""

import logging

import nbdist

CELL = """
import gc, os, sys
os.environ["TORCH_LOGS"] = "+dynamo"
was_loaded, states = "torch" in sys.modules, set()
sys.addaudithook(
    lambda event, args: event == "import"
    and args[0].startswith(("torch.nn.", "torch._dynamo."))
    and states.add(gc.isenabled())
)
import logging, torch
torch.optim.SGD([torch.zeros(1)])
result = was_loaded, logging.getLogger("torch._dynamo").level, states, gc.isenabled()
"""


def test_start_omits_debugpy_which_cell_can_import():
    with nbdist.Cluster(1) as cluster:
        cluster.execute("import sys; was_loaded = 'debugpy' in sys.modules; import debugpy")
        assert cluster.pull("was_loaded") == [False]


def test_torch_import_sees_variables_of_its_cell_and_pauses_collector():
    with nbdist.Cluster(1) as cluster:
        cluster.execute(CELL)
        assert cluster.pull("result") == [(False, logging.DEBUG, {False}, True)]
