"""The exit handlers of ranks on other hosts."""

from pathlib import Path

import pytest
from testbed import assert_no_leaks

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("options", ["--hosts a,b", "--launcher slurm --nodes 2 -n 2"])
def test_remote_handlers_outlive_kernel_shutdown(private_kernel, options):
    with assert_no_leaks(timeout_seconds=30):
        private_kernel.run_checked(f"%distributed start {options}")
        private_kernel.run_checked("""
            %%distributed
            import atexit, pathlib, time
            atexit.register(pathlib.Path(f"result-{nbdist.rank()}").touch)
            atexit.register(time.sleep, 9)  # longer than Jupyter waits for the kernel
        """)
        private_kernel.manager.shutdown_kernel()
    assert len(list(Path().glob("result-*"))) == 2
