"""Direct copies between ranks, the pool of large results, and `out=`, against NumPy."""

import ctypes
import errno
import platform
import struct

import numpy as np
import pytest
import torch

import nbdist

ROW_LENGTH = 1001


def create_rows(rank, row_count):
    return np.random.default_rng(rank).random((row_count, ROW_LENGTH))


def assert_copies_match_numpy():
    rank, size = nbdist.rank(), nbdist.size()
    for strided_rank in None, 1:
        for row_counts in [300, 300, 300], [0, 203, 17], [600, 1, 0]:
            inputs = [create_rows(peer, row_counts[peer]) for peer in range(size)]
            x = inputs[rank].repeat(2, 1)[:, ::2] if rank == strided_rank else inputs[rank]
            np.testing.assert_equal(nbdist.allgather(x), np.concatenate(inputs))
            expected = np.concatenate([np.array_split(each, size)[rank] for each in inputs])
            np.testing.assert_equal(nbdist.alltoall(x), expected)
        for root, inplace_ranks in (0, range(size)), (1, range(size)), (1, [0]), (0, [0]), (0, []):
            x = create_rows(rank, 99).repeat(2, 1)[:, ::2]
            x = x if rank == strided_rank else x.copy()
            result = nbdist.broadcast(x, root, inplace=rank in inplace_ranks)
            np.testing.assert_equal(result, create_rows(root, 99))


@pytest.mark.parametrize("size", [2, 3])
def test_large_copies_match_numpy(get_shared_cluster, size):
    get_shared_cluster(size).run(assert_copies_match_numpy)


def deny_system_call(number):
    """Installs a seccomp filter on this thread, as a container runtime may."""
    load_number, jump_if_equal, return_value = 0x20, 0x15, 0x06
    instructions = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (return_value, 0, 0, 0x50000 | errno.EPERM),
        (return_value, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc, set_no_new_privileges, set_seccomp, filter_mode = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert libc.prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the system calls' numbers differ")
def test_large_copies_match_numpy_if_one_rank_is_denied_access():
    with nbdist.Cluster(2) as cluster:
        for number in 311, 310:  # process_vm_writev, process_vm_readv
            cluster.options(ranks=[1]).run(deny_system_call, number)
            cluster.run(assert_copies_match_numpy)


def test_reused_memory_never_belongs_to_a_live_result(two_rank_cluster):
    def gather_repeatedly():
        kept_rows = []
        for value in range(12):
            result = nbdist.allgather(np.full(600_000, value))
            if value % 3 == 0:
                kept_rows.append(result[-9:])
        result.resize(2_000_000, refcheck=False)  # requires an array that owns its data
        return [set(rows.tolist()) for rows in kept_rows], set(result.tolist())

    assert two_rank_cluster.run(gather_repeatedly) == [([{0}, {3}, {6}, {9}], {0, 11})] * 2


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_out_receives_the_result(two_rank_cluster, convert):
    def call_with_outputs():
        inputs = [create_rows(rank, 4) for rank in range(2)]
        x, rows = convert(inputs[nbdist.rank()]), slice(2 * nbdist.rank(), 2 * nbdist.rank() + 2)
        for collective, expected in [
            (nbdist.allgather, np.concatenate(inputs)),
            (nbdist.alltoall, np.concatenate([each[rows] for each in inputs])),
            (nbdist.reduce_scatter, sum(inputs)[rows]),
        ]:
            for order in "CF":
                out = convert(np.zeros(expected.shape, order=order))
                assert collective(x, out=out) is out
                np.testing.assert_equal(np.asarray(out), expected)
            for wrong in np.zeros(expected.size), expected[1:].copy(), expected.astype("f"):
                with pytest.raises(ValueError, match="out is float"):
                    collective(x, out=convert(wrong))
        assert nbdist.alltoall(x, out=x) is x
        np.testing.assert_equal(np.asarray(x), np.concatenate([each[rows] for each in inputs]))

    two_rank_cluster.run(call_with_outputs)
