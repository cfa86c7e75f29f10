"""Lists this process's `multiprocessing` children from any thread.

`active_children()` also reaps them, which races with their owner's `join`, and psutil reads every
process of the host.
"""

import sys
from contextlib import suppress


def list_worker_pids() -> list[int]:
    """Includes children that have exited and have not been joined."""
    pids = []
    # The module may be absent, or partly imported.
    for child in list(getattr(sys.modules.get("multiprocessing.process"), "_children", ())):
        with suppress(ValueError):  # another thread has closed it
            pids.append(child.pid)
    return pids
