"""The C++ core: shared memory, synchronization and reductions. Callers format its errors."""

from ._native import (
    BFLOAT16,
    RANGE_BYTES,
    Channel,
    Fault,
    FaultKind,
    RankState,
    RankStateTable,
    check_thread_allowed,
    create_memory_file,
    dequantise,
    hash_dense_layouts,
    quantise,
    reduce_arrays,
    set_socket_linger,
    set_stale_threads,
    view_tensors,
)

__all__ = [
    "BFLOAT16",
    "RANGE_BYTES",
    "Channel",
    "Fault",
    "FaultKind",
    "RankState",
    "RankStateTable",
    "check_thread_allowed",
    "create_memory_file",
    "dequantise",
    "hash_dense_layouts",
    "quantise",
    "reduce_arrays",
    "set_socket_linger",
    "set_stale_threads",
    "view_tensors",
]
