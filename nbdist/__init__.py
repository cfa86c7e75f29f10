"""Distributed PyTorch that behaves like an ordinary notebook.

Imports are lazy, so importing this package loads none of torch, MPI, matplotlib or Comet.
"""

from . import comet as comet
from .bootstrap import initialize_process
from .errors import CellError, ClusterError, MapError, MismatchError, NbdistError, PeerError
lazy from . import torch as torch
lazy from .cluster import Cluster, attach_cluster, current_cluster
lazy from .cluster.sweep import Sweep, get_last_sweep
lazy from .collectives import (
    allgather,
    allgather_object,
    allreduce,
    allreduce_async,
    alltoall,
    barrier,
    broadcast,
    broadcast_object,
    buffer,
    join,
    local_rank,
    local_size,
    new_group,
    rank,
    rank_zero_first,
    recv,
    reduce_scatter,
    seed,
    send,
    size,
)
lazy from .daemon.lifecycle import list_clusters
lazy from .display import dashboard
lazy from .magics import load_ipython_extension as load_ipython_extension
lazy from .sweeps.api import run_sweep
lazy from .sweeps.space import Uniform
lazy from .tracking import (
    Histogram,
    Image,
    Run,
    Text,
    end_run,
    export_trace,
    last_run,
    log,
    log_artifact,
    register_logger_key,
    runs,
    start_run,
)

__all__ = [
    "CellError",
    "Cluster",
    "ClusterError",
    "Histogram",
    "Image",
    "MapError",
    "MismatchError",
    "NbdistError",
    "PeerError",
    "Run",
    "Sweep",
    "Text",
    "Uniform",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_async",
    "alltoall",
    "attach_cluster",
    "barrier",
    "broadcast",
    "broadcast_object",
    "buffer",
    "current_cluster",
    "dashboard",
    "end_run",
    "export_trace",
    "get_last_sweep",
    "join",
    "last_run",
    "list_clusters",
    "local_rank",
    "local_size",
    "log",
    "log_artifact",
    "new_group",
    "rank",
    "rank_zero_first",
    "recv",
    "reduce_scatter",
    "register_logger_key",
    "run_sweep",
    "runs",
    "seed",
    "send",
    "size",
    "start_run",
]

initialize_process()
