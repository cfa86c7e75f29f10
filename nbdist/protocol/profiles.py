"""Where a rank spent a job with `--profile`."""

from dataclasses import dataclass, field
from typing import Literal

PROFILE_TYPE = "profile"
"""The type of a display whose content's "profile" is a `RankProfile`."""

type FrameKind = Literal["user", "library", "collective"]


@dataclass
class ProfileNode:
    """A library's function or a line of the user's code, as called from one path."""

    label: str
    location: str
    kind: FrameKind
    seconds: float
    """Wall time, including the callees."""
    children: list[ProfileNode] = field(default_factory=list)
    """In an order that is the same on all ranks."""


@dataclass
class RankProfile:
    """The call tree of a rank's main thread, without its shortest paths."""

    seconds_by_kind: dict[FrameKind, float]
    """All sampled time, by the kind of the innermost frame."""
    roots: list[ProfileNode]

    @property
    def seconds(self) -> float:
        return sum(self.seconds_by_kind.values())
