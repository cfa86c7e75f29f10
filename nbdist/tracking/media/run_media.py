"""The members of `Run` that read its media and artifacts."""

import warnings
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.system.rank_format import format_ranks

from ..series import RunSeries
from .artifacts import Artifact, assign_unique_names
from .files import RunFiles
from .text import Text
from .values import MEDIA_CLASSES, Media, compute_media_id, format_media_path

_MISSING_FILE_CAUSES = (
    "The disk was full, the file was deleted or damaged, or the run's store is on another host."
)


@dataclass(eq=False, repr=False, kw_only=True)
class RunMedia(RunSeries):
    """The part of `Run` that holds its files."""

    files: RunFiles = field(default_factory=RunFiles)
    artifacts: dict[Artifact, None] = field(default_factory=dict)
    """An ordered set, which only grows."""

    @property
    def media_names(self) -> list[str]:
        """The names under which images, histograms or text were logged, in order of appearance."""
        return list(dict.fromkeys(name for name, _ in list(self.media_points)))

    @property
    def artifact_paths(self) -> dict[str, Path]:
        """By name, the stored copies of the files and directories from `log_artifact`.

        If a name was logged with several contents, it has the latest of the lowest rank. Earlier
        ones are `name@v1`, `name@v2` and so on, and another rank's is, for example, `name@rank1`.

        Example:
            state = torch.load(run.artifact_paths["model.pt"])
        """
        len(self.media_points)  # makes a new mirror fetch its content
        artifacts = assign_unique_names(list(self.artifacts))
        paths = {name: self.files.find_file(artifact.path) for name, artifact in artifacts.items()}
        if missing_names := [name for name, path in paths.items() if not path]:
            self._warn_of_missing_files(f"the artifacts {missing_names}")
        return {name: path for name, path in paths.items() if path}

    def get_media(self, name: str, rank: int = 0) -> list[tuple[int, Media]]:
        """Reads the images, histograms or text that one rank logged under one name.

        Args:
            name: The name that was given to `log`.
            rank: The rank that logged it.

        Returns:
            Pairs of a step and an `Image`, `Histogram` or `Text`, in the order they were logged.
            A figure has become an `Image`.

        Example:
            step, image = nbdist.last_run().get_media("samples")[-1]
        """
        points = self._read_media_points(name, rank)[:]
        values = map(self._load_media, points[2::3])
        pairs = [
            (int(step), value) for step, value in zip(points[::3], values, strict=True) if value
        ]
        if missing_count := len(points) // 3 - len(pairs):
            self._warn_of_missing_files(f"{missing_count} values of {name!r}")
        return pairs

    def get_media_ranks(self, name: str) -> list[int]:
        """Returns the ranks that logged media under `name`, in order.

        Example:
            ranks = run.get_media_ranks("samples")
        """
        return sorted(rank for other, rank in list(self.media_points) if other == name)

    def get_media_steps(self, name: str, rank: int = 0) -> list[int]:
        """Returns the steps of `get_media`, without reading any value.

        Example:
            last_step = run.get_media_steps("samples")[-1]
        """
        return list(map(int, self._read_media_points(name, rank)[::3]))

    def read_media(self, name: str, rank: int, index: int) -> Media:
        """Reads the value at `index` of `get_media_steps`.

        Raises:
            NbdistError: Its file is missing or damaged.

        Example:
            latest_image = run.read_media("samples", rank=0, index=-1)
        """
        points = self._read_media_points(name, rank)
        if value := self._load_media(points[3 * index + 2]):
            return value
        raise NbdistError(
            f"{name!r} of step {int(points[3 * index])} is not in {self.files.directory}. "
            f"{_MISSING_FILE_CAUSES}"
        )

    def _read_media_points(self, name: str, rank: int) -> array[float]:
        if (name, rank) in self.media_points:
            return self.read_points((name, rank), "media")
        if ranks := self.get_media_ranks(name):
            raise KeyError(f"{name!r} was logged on {format_ranks(ranks)}, not on {rank}")
        is_metric = any(metric == name for metric, _ in list(self.points))
        hint = f". For its numbers, call series({name!r})" * is_metric
        raise KeyError(f"this run has no media {name!r}, only {self.media_names}{hint}")

    def _load_media(self, media_id: float) -> Media | None:
        classes = {format_media_path(media_id, cls): cls for cls in MEDIA_CLASSES}
        if file := self.files.find_queued_file(*classes):
            return classes[file.path].from_bytes(file.data)
        if path := self.files.find_file(*classes):
            with suppress(OSError, UnicodeDecodeError):
                media_class, data = classes[f"media/{path.name}"], path.read_bytes()
                # The writer may have hidden more secrets in a text.
                if media_class is Text or compute_media_id(data) == media_id:
                    return media_class.from_bytes(data)
        return None

    def _warn_of_missing_files(self, description: str) -> None:
        warnings.warn(
            f"nbdist skips {description}, which it cannot read from {self.files.directory}. "
            f"{_MISSING_FILE_CAUSES}",
            stacklevel=3,
        )
