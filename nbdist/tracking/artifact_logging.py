"""`log_artifact`, which streams a file or directory into the current run."""

import hashlib
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from .lifecycle import get_logging_rank
from .media.artifacts import Artifact
from .media.files import ArtifactChunk, ArtifactCommit, RunFiles
from .metrics import convert_step, ensure_logged_run
from .params import normalize_text
from .store import get_runs_directory

MAX_ARTIFACT_BYTES = 100 * 10**9
_CHUNK_BYTES = 4 << 20
_MAX_FILE_NAME_BYTES = 255


def log_artifact(
    path: str | os.PathLike[str], *, name: str | None = None, step: int | None = None
) -> None:
    """Copies a file or directory of at most 100 GB into the current run.

    Any rank may call it alone. Once it returns, `path` may be changed or deleted. A name may be
    logged again and by several ranks, and `run.artifact_paths` then has each distinct content.

    Args:
        path: The file or directory. Symbolic links are followed.
        name: Its key in `run.artifact_paths`. By default, the last part of `path`.
        step: The training step that it belongs to.

    Example:
        torch.save(model.state_dict(), "model.pt")
        nbdist.log_artifact("model.pt")
    """
    if not isinstance(path, str | os.PathLike) or path == "":
        raise TypeError(f"path must name a file or directory, got {path!r:.60}")
    source = Path(path).expanduser()
    name = _normalize_name(os.path.basename(os.path.abspath(source)) if name is None else name)
    step = None if step is None else convert_step(step)
    entries = list(_list_entries(source, name.rpartition("/")[2], ()))
    if (size := sum(size or 0 for _, _, size in entries)) > MAX_ARTIFACT_BYTES:
        raise ValueError(
            f"an artifact is limited to {MAX_ARTIFACT_BYTES:,} bytes, but {source} has {size:,}. "
            "Log a part of it, or keep its path in run.params."
        )
    run, upload_id = ensure_logged_run(), uuid.uuid4().hex
    try:
        sha256 = _upload_entries(run.files, upload_id, entries)
    except BaseException:
        run.files.add_operations([ArtifactCommit(upload_id)])
        raise
    artifact = Artifact(name, step, get_logging_rank(), size, sha256, time.time())
    run.files.add_operations([ArtifactCommit(upload_id, artifact.path, size)])
    run.artifacts[artifact] = None


type _Entry = tuple[Path, str, int | None]
"""A source, its path in the upload, and its size, which is None for a directory."""


def _normalize_name(name: object) -> str:
    text = normalize_text(name).strip().rstrip("/")
    if "\0" in text or any(
        part in ("", ".", "..") or len(part.encode()) > _MAX_FILE_NAME_BYTES
        for part in text.split("/")
    ):
        raise ValueError(
            f"name must be a relative path without '.' or '..', such as 'models/best.pt', whose "
            f"parts have at most {_MAX_FILE_NAME_BYTES} bytes; got {text!r}"
        )
    return text


def _list_entries(source: Path, path: str, ancestors: tuple[Path, ...]) -> Iterator[_Entry]:
    status = source.stat()
    if stat.S_ISREG(status.st_mode):
        yield source, path, status.st_size
    elif not stat.S_ISDIR(status.st_mode):
        raise ValueError(f"an artifact holds only files and directories, but {source} is neither")
    elif (real_path := source.resolve()) in ancestors:
        raise ValueError(
            f"{source} links to a directory that contains it, so a copy would be infinite"
        )
    elif not (ancestors and real_path == get_runs_directory().resolve()):  # as within "."
        yield source, path, None
        for child in sorted(source.iterdir()):
            yield from _list_entries(child, f"{path}/{child.name}", (*ancestors, real_path))


def _upload_entries(files: RunFiles, upload_id: str, entries: list[_Entry]) -> str:
    """Returns the hash for `Artifact.sha256`."""
    tree_hash = hashlib.sha256(b"directory")
    for source, path, size in entries:
        file_hash = hashlib.sha256()
        for offset, data in [(0, None)] if size is None else _read_chunks(source, size):
            file_hash.update(b"directory" if data is None else data)
            files.add_operations([ArtifactChunk(upload_id, path, offset, data)])
            files.limit_backlog()
        tree_hash.update(os.fsencode(path.partition("/")[2]) + b"\0" + file_hash.digest())
    return (tree_hash if entries[0][2] is None else file_hash).hexdigest()


def _read_chunks(source: Path, size: int) -> Iterator[tuple[int, bytes]]:
    """Yields offsets and data up to `size`, so that a growing file is copied as it was."""
    with open(source, "rb") as file:
        for offset in range(0, size or 1, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - offset)
            if len(data := file.read(length)) < length:
                raise OSError(f"{source} was truncated while log_artifact read it")
            yield offset, data
