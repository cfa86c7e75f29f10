"""Measures whether reducing buckets during the backward pass makes the pass faster.

Overlap gains time only with a spare CPU. With or without it, a rank makes the same collective calls
and gets the same bits, so each rank decides independently.
"""

_WARMUP_PASS_COUNT = 3
# Whether each pass overlaps. The order within pairs alternates, because the early steps of a loop
# get faster regardless of overlap.
_OVERLAP_SCHEDULE = [False] * _WARMUP_PASS_COUNT + [False, True, True, False] * 3
_MAX_DURATION_RATIO = 0.95  # of an overlapped pass to a sequential one, to count as faster


class OverlapTuner:
    """Times the first passes with and without overlap, and then selects the faster mode."""

    def __init__(self, is_possible: bool) -> None:
        self.decision: bool | None = None if is_possible else False
        """Whether to overlap, or None while passes are being timed."""
        self._seconds_by_mode: dict[bool, list[float]] = {False: [], True: []}

    def should_overlap(self) -> bool:
        return _OVERLAP_SCHEDULE[self._count_passes()] if self.decision is None else self.decision

    def record_duration(self, seconds: float) -> None:
        """Records a pass that ran in the mode that `should_overlap` returned."""
        if self.decision is not None:
            return
        self._seconds_by_mode[self.should_overlap()].append(seconds)
        if self._count_passes() == len(_OVERLAP_SCHEDULE):
            sequential_seconds = self._seconds_by_mode[False][_WARMUP_PASS_COUNT:]
            pairs = zip(self._seconds_by_mode[True], sequential_seconds, strict=True)
            slow_pair_count = sum(
                overlapped > _MAX_DURATION_RATIO * sequential for overlapped, sequential in pairs
            )
            self.decision = slow_pair_count <= 1

    def _count_passes(self) -> int:
        return sum(map(len, self._seconds_by_mode.values()))
