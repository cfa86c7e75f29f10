"""Every message between the kernel, the supervisor and the ranks, as typed records.

A rank monitor imports this package before it forks, so this module must not import `jobs`, which
loads NumPy and the collectives.
"""

from .ranks import Frame, RankInfo, RankSnapshot

__all__ = ["Frame", "RankInfo", "RankSnapshot"]
