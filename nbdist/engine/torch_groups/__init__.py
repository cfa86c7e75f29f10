"""Supervises the Gloo and NCCL groups that a user creates on a cluster's ranks.

- `creation`: intercepts `init_process_group` and `new_group`.
- `guard`: one group's call counts, its abort and its reconnection.
- `any_source`: the one call that an abort would not otherwise end.
- `monitor`: applies the start and end of each job, and the peers' states, to all groups.
"""

from .creation import GroupFactory
from .monitor import GroupMonitor

__all__ = ["GroupFactory", "GroupMonitor"]
