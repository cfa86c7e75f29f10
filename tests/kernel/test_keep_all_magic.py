"""`%distributed restart --keep-all` in a real kernel."""

import pytest

KILLED_CELL = """%%distributed --push data
import os
class Wrapper:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
class Allocator:
    def __setstate__(self, state): raise MemoryError
wrapper, allocator, z = Wrapper([]), Allocator(), 10 + nbdist.rank()
allocator.byte_count = 1
if nbdist.rank() == 0: os.kill(os.getpid(), 9)
nbdist.barrier()
"""


@pytest.mark.slow
def test_variable_that_fails_to_unpickle_is_listed(private_kernel):
    private_kernel.run_checked("data = [1, 2]\n%distributed start -n 2")
    assert "%distributed restart --keep-all" in private_kernel.run(KILLED_CELL).traceback
    assert "MemoryError" in private_kernel.run("%distributed restart --keep-all").traceback
    private_kernel.run_checked("%%distributed --ranks 1\ndel allocator")
    text = private_kernel.run_checked("%distributed restart --keep-all").text
    assert "Not kept on rank 1: wrapper (unpickling raises RecursionError" in text
    assert "Missing on the new rank 0, since they may differ by rank: z." in text
    private_kernel.run_checked("""
        %%distributed
        assert Wrapper(data).index(2) == 1 and "wrapper" not in globals()
        assert globals().get("z") == [None, 11][nbdist.rank()]
    """)


@pytest.mark.slow
def test_imports_and_definitions_survive_both_kinds_of_restart(private_kernel):
    directory = private_kernel.directory
    (directory / "outer_module.py").write_text("import sys; sys.flag = 7; import inner_module")
    (directory / "inner_module.py").write_text("import sys; FLAG = getattr(sys, 'flag', None)")
    private_kernel.run_checked("%distributed start -n 2")
    private_kernel.run_checked("""
        %%distributed
        import os, outer_module
        def get_offset(offset=10 + nbdist.rank()): return offset
    """)
    private_kernel.run_checked("""
        %%distributed --max-restarts 1
        if get_offset() == 11 and not os.path.exists("killed"):
            os.mkdir("killed")
            os.kill(os.getpid(), 9)
        assert outer_module.inner_module.FLAG == 7
    """)
    private_kernel.run("%%distributed --ranks 1\nos.kill(os.getpid(), 9)")
    text = private_kernel.run_checked("%distributed restart --keep-all").text
    assert "may differ by rank: get_offset." in text
    private_kernel.run_checked("%%distributed\nassert outer_module.inner_module.FLAG == 7")
