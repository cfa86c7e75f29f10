"""The client: `Cluster` starts ranks, runs cells and functions on them, and transfers objects."""

from .cluster import Cluster
from .current import attach_cluster, current_cluster

__all__ = ["Cluster", "attach_cluster", "current_cluster"]
