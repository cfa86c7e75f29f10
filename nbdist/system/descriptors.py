"""Raises this process's limit on open files, which its children inherit."""

import errno
import resource

import psutil

# The controller needs the most: about 75, and 6 connections to each rank.
_BASE_COUNT = 96
_COUNT_PER_RANK = 6


def count_required_descriptors(world_size: int) -> int:
    return _BASE_COUNT + _COUNT_PER_RANK * world_size


def reserve_descriptors(world_size: int) -> None:
    """Raises the soft limit until twice the required descriptors are free, or to the hard limit.

    Raises:
        OSError: The hard limit is too low. ZeroMQ may abort a process that reaches it.
    """
    required_count = count_required_descriptors(world_size)
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        open_count = psutil.Process().num_fds()
    except OSError:  # counting needs a free descriptor
        open_count = soft_limit
    if hard_limit < open_count + required_count:
        raise OSError(
            errno.EMFILE,
            f"Too many open files: {open_count} are open and {required_count} more are needed, "
            f"but the hard limit is {hard_limit}",
        )
    new_limit = max(soft_limit, min(open_count + 2 * required_count, hard_limit))
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
