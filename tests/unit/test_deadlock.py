"""The deadlock criterion, compared with a simulation that releases every rank that it can."""

from hypothesis import given
from hypothesis import strategies as st

from nbdist.engine.stack_format import select_user_frames
from nbdist.protocol import Frame, RankSnapshot
from nbdist.supervisor.deadlock import find_deadlocked_ranks

RANK_COUNT = 6
rank_waits = st.lists(st.frozensets(st.integers(0, RANK_COUNT - 1), min_size=1), max_size=2)


@given(st.lists(rank_waits, min_size=RANK_COUNT, max_size=RANK_COUNT))
def test_deadlocked_ranks_are_those_that_no_schedule_releases(waits_by_rank):
    """A running rank may enter any collective, and one that all have entered releases its rank."""
    running_ranks = {rank for rank, waits in enumerate(waits_by_rank) if not waits}
    for _ in range(RANK_COUNT):
        running_ranks |= {
            rank
            for rank, waits in enumerate(waits_by_rank)
            if any(absent_ranks <= running_ranks for absent_ranks in waits)
        }
    snapshots = {
        rank: RankSnapshot((), tuple(waits), bool(waits))
        for rank, waits in enumerate(waits_by_rank)
    }
    assert find_deadlocked_ranks(snapshots) == sorted(set(range(RANK_COUNT)) - running_ranks)


def test_rank_inside_an_import_is_located_at_the_users_line():
    files = [
        "train.py",
        "/usr/lib/python3.15/importlib/__init__.py",
        "<frozen importlib._bootstrap>",
    ]
    stack = [Frame(file=file, line=1, function="<module>", source="") for file in files]
    assert select_user_frames(stack) == stack[:1]
