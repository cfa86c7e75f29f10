"""Writes a run's media and artifacts to its directory. A file appears whole, by a rename."""

import os
import shutil
import uuid
from pathlib import Path

from nbdist.errors import NbdistError

from ..media.files import ArtifactChunk, ArtifactCommit, FileOperation, MediaFile
from ..media.text import Text
from ..notices import post_notice
from ..redaction import known_api_keys, redact_value
from .directories import create_directory, create_private_file


class DirectoryWriter:
    """Applies file operations to `directory`, which is `<id>/` in the store."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def apply_operation(self, operation: FileOperation) -> None:
        try:
            match operation:
                case MediaFile():
                    self._write_media(operation)
                case ArtifactChunk():
                    self._write_chunk(operation)
                case ArtifactCommit():
                    self._commit_artifact(operation)
        except NbdistError as error:  # which a retry would not resolve
            post_notice(f"nbdist: {error}")

    def copy_files(self, source: Path) -> None:
        """Copies what was saved to `source`, the run's directory in an earlier store."""
        for name in "media", "artifacts":
            if (source / name).exists():
                self._create_directories(self.directory / name)
                shutil.copytree(source / name, self.directory / name, dirs_exist_ok=True)

    def _write_media(self, file: MediaFile) -> None:
        path, data = self._resolve_path(file.path), file.data
        if path.exists():
            return
        # This process may know secrets that the rank does not, such as those in parameters.
        if path.suffix == Text.file_suffix and any(
            key in data.decode() for key in list(known_api_keys)
        ):
            data = redact_value(data.decode()).encode()
        self._create_directories(path.parent)
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            create_private_file(temporary_path).write_bytes(data)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def _write_chunk(self, chunk: ArtifactChunk) -> None:
        path = self._resolve_path(f"{_format_staging_path(chunk.upload_id)}/{chunk.path}")
        self._create_directories(path if chunk.data is None else path.parent)
        if chunk.data is not None:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if chunk.offset <= file.seek(0, os.SEEK_END):  # or an earlier chunk was lost
                    file.seek(chunk.offset)
                    file.write(chunk.data)

    def _commit_artifact(self, commit: ArtifactCommit) -> None:
        staging = self._resolve_path(_format_staging_path(commit.upload_id))
        if commit.path and not (path := self._resolve_path(commit.path)).exists():
            size = sum(file.stat().st_size for file in staging.rglob("*") if file.is_file())
            if size == commit.size and (staging / path.name).exists():
                self._create_directories(path.parent)
                (staging / path.name).rename(path)
            else:
                post_notice(
                    f"nbdist could not save all {commit.size:,} bytes of the artifact "
                    f"{path.name!r} to {self.directory}. Free some space, and log it again."
                )
        shutil.rmtree(staging, ignore_errors=True)

    def _resolve_path(self, relative_path: str) -> Path:
        parts = relative_path.split("/")
        if parts[0] not in ("media", "artifacts") or ".." in parts:
            raise NbdistError(f"the file {relative_path!r} is outside its run, and was discarded")
        return self.directory.joinpath(*parts)

    def _create_directories(self, directory: Path) -> None:
        """`mkdir(parents=True)` would not make the parents private."""
        if directory == self.directory.parent:
            create_directory(directory)
        elif not directory.exists():
            self._create_directories(directory.parent)
            directory.mkdir(mode=0o700, exist_ok=True)


def _format_staging_path(upload_id: str) -> str:
    return f"artifacts/.partial-{upload_id}"
