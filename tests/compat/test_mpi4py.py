"""`MPI.COMM_WORLD` is an attribute that can be replaced, and that mpi4py's importers then get."""

import subprocess
import sys


def test_comm_world_is_replaced_and_restored():
    code = """
from mpi4py import MPI
from nbdist.compat.mpi4py import restrict_comm_world
class ThreeRankComm(MPI.Intracomm):
    size = 3
MPI.COMM_WORLD = original = ThreeRankComm(MPI.COMM_WORLD)
handle = original.handle
with restrict_comm_world(1, 2):
    from mpi4py.MPI import COMM_WORLD
    assert (COMM_WORLD.Get_rank(), COMM_WORLD.Get_size()) == (1, 2)
    assert original.handle == MPI.COMM_NULL.handle
assert MPI.COMM_WORLD is original and original.handle == handle
"""
    subprocess.run([sys.executable, "-c", code], check=True)
