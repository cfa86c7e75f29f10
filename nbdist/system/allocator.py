"""Stops glibc from returning freed gradients to the OS, only to page-fault them in the next step.

Data-parallel training frees the gradients once they are in a bucket. For layers of several
megabytes, the resulting page faults cost more than the averaging. The same holds for the copies
that are sent between hosts.
"""

import ctypes
import os
import platform

RETAINED_HEAP_BYTES = 128 << 20
_MMAP_THRESHOLD_BYTES = 32 << 20  # the maximum of glibc's dynamic threshold
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h


def retain_freed_memory() -> None:
    """Raises glibc's mmap and trim thresholds, unless the user has configured them."""
    is_user_configured = any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_user_configured:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, RETAINED_HEAP_BYTES)
