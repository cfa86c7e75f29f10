"""`Cluster.map`: reads items, hands them out in chunks, and collects their outcomes."""

from .scheduler import run_map

__all__ = ["run_map"]
