"""A run's media and artifacts, which an uploader reads from the store and sends as assets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbdist.tracking.deltas import RunDelta
from nbdist.tracking.media.files import RunFiles
from nbdist.tracking.media.histogram import Histogram
from nbdist.tracking.media.image import Image
from nbdist.tracking.media.values import MEDIA_CLASSES, format_media_path

from .options import CometOptions


class Asset(NamedTuple):
    """A value of `log`, or an artifact."""

    name: str
    rank: int
    step: int | None
    path: Path | None
    """None if it could not be saved."""
    is_artifact: bool = False


def list_assets(delta: RunDelta, files: RunFiles) -> Iterator[Asset]:
    for (name, rank), points in delta.select_points("media").items():
        for step, media_id in zip(points[::3], points[2::3], strict=True):
            path = files.find_file(*(format_media_path(media_id, cls) for cls in MEDIA_CLASSES))
            yield Asset(name, rank, int(step), path)
    for artifact in delta.artifacts:
        path = files.find_file(artifact.path)
        yield Asset(artifact.name, artifact.rank, artifact.step, path, is_artifact=True)


def upload_asset(experiment: Any, asset: Asset, options: CometOptions) -> None:
    """Raises `OSError` if its file cannot be read."""
    if not (path := asset.path):
        raise FileNotFoundError("nbdist could not save the file")
    name, step = options.format_metric_name(asset.name, asset.rank), asset.step
    metadata = {"name": asset.name, "rank": asset.rank}
    if asset.is_artifact:  # the rank comes first, since Comet relies on the file's extension
        root = Path("" if options.per_rank else f"rank{asset.rank}", asset.name)
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            file_name = str(root / file.relative_to(path))
            experiment.log_asset(str(file), file_name, step=step, metadata=metadata)
    elif path.suffix == Image.file_suffix:
        experiment.log_image(str(path), name, step=step, metadata=metadata)
    elif path.suffix != Histogram.file_suffix:
        experiment.log_text(path.read_bytes().decode(), step=step, metadata=metadata)
    elif (histogram := Histogram.from_bytes(path.read_bytes())).counts.any():  # or the SDK warns
        experiment.log_histogram_3d(_convert_histogram(histogram), name, step, metadata=metadata)


def _convert_histogram(histogram: Histogram) -> Any:
    """Comet's bins are fixed, so each count goes to the one that holds its bin's centre."""
    import comet_ml

    converted: Any = comet_ml.Histogram()  # type: ignore[no-untyped-call]
    centres = np.nan_to_num(histogram.edges[:-1] / 2 + histogram.edges[1:] / 2)
    indices = np.searchsorted(converted.values, centres, side="right") - 1
    np.add.at(converted.counts, indices, histogram.counts)
    return converted
