"""The records of a run's artifacts, and the names under which users find them."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple


class Artifact(NamedTuple):
    """One call of `log_artifact`."""

    name: str
    step: int | None
    rank: int
    size: int
    sha256: str
    """Of a file's content, or of a directory's paths and their hashes."""
    timestamp: float

    @property
    def path(self) -> str:
        """Relative to the run's directory. Equal content is stored once, and never overwritten."""
        return f"artifacts/{self.sha256[:16]}/{PurePosixPath(self.name).name}"


def assign_unique_names(artifacts: Iterable[Artifact]) -> dict[str, Artifact]:
    """Names each distinct content. The latest of the lowest rank keeps the plain name."""
    histories: defaultdict[tuple[str, int], list[Artifact]] = defaultdict(list)
    for artifact in artifacts:
        history = histories[artifact.name, artifact.rank]
        if not history or history[-1].sha256 != artifact.sha256:
            history.append(artifact)
    named: dict[str, Artifact] = {}
    listed_contents: set[tuple[str, str]] = set()
    for (name, rank), history in sorted(histories.items()):
        latest_name = f"{name}@rank{rank}" if name in named else name
        names = [*(f"{latest_name}@v{n}" for n in range(1, len(history))), latest_name]
        for unique_name, artifact in zip(names, history, strict=True):
            if (name, artifact.sha256) not in listed_contents:  # as when all ranks log one file
                named[unique_name] = artifact
        listed_contents.update((name, artifact.sha256) for artifact in history)
    return named
