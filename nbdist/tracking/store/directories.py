"""The store's paths, and the permissions that keep them private."""

import functools
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

_DEFAULT_HOME = ".nbdist"
_GITIGNORE_TEXT = "*\n"
_GENERATED_NAME = re.compile(r"\.?\d{8}-\d{6}\.\d{6}-\w{8}\b")  # begins with a run id


def get_runs_directory() -> Path:
    home = os.environ.get("NBDIST_HOME", "").strip() or _DEFAULT_HOME
    directory = Path(home).expanduser() / "runs"
    try:
        return directory.absolute()
    except FileNotFoundError:  # the working directory was deleted, so saves fail until it changes
        return directory


def get_run_path(run_id: str, directory: Path | None = None) -> Path:
    """`directory` defaults to that of the current store."""
    return (directory or get_runs_directory()) / f"{run_id}.sqlite"


def list_run_ids() -> list[str]:
    """Oldest first."""
    try:
        names = os.listdir(get_runs_directory())
    except OSError:  # no run has been saved
        return []
    suffix = ".sqlite"
    return sorted(n.removesuffix(suffix) for n in names if n.endswith(suffix) and n[0] != ".")


def create_directory(directory: Path) -> None:
    """Creates a private subdirectory of the store's home, and makes an older store private."""
    if not directory.exists():
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        create_private_file(directory / ".gitignore").write_text(_GITIGNORE_TEXT)
    _restrict_home(directory.parent.resolve())


def create_private_file(path: Path) -> Path:
    """Creates an empty file that only its owner can read, and returns `path`."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
    return path


@functools.cache
def _restrict_home(home: Path) -> None:
    """NBDIST_HOME may name a directory of the user's, even one with its own `runs` or `logs`."""
    if home.name == _DEFAULT_HOME:
        _restrict_tree(home)
        return
    for directory in home / "runs", home / "logs":
        with suppress(OSError):  # it is absent, or another user's
            names = os.listdir(directory)
            generated_names = list(filter(_GENERATED_NAME.match, names))
            if set(names).difference(generated_names) == {".gitignore"}:
                _restrict_tree(directory)
            else:
                for name in generated_names:
                    _restrict_tree(directory / name)


def _restrict_tree(path: Path) -> None:
    """Follows no link. A directory is restricted last, so that a private one can be skipped."""
    with suppress(OSError):  # it is another user's, or the file system has no permissions
        mode = path.lstat().st_mode
        if mode & 0o077 and not stat.S_ISLNK(mode):
            if stat.S_ISDIR(mode):
                for child in path.iterdir():
                    _restrict_tree(child)
            path.chmod(stat.S_IMODE(mode) & ~0o077)
