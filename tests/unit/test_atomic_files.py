"""A guarded write leaves what a plain write would, apart from being atomic."""

import io
import os
import tempfile
from pathlib import Path

import pytest

from nbdist.system.atomic_files import guard_write


def write_bytes(destination, data):
    with guard_write(destination) as target:
        Path(target).write_bytes(data) if isinstance(target, str) else target.write(data)


def test_symbolic_link_and_permissions_survive():
    Path("link").symlink_to("target")
    write_bytes("link", b"first")
    os.chmod("target", 0o640)
    write_bytes(Path("link"), b"new")
    assert Path("link").is_symlink()
    assert Path("target").read_bytes() == b"new"
    assert os.stat("target").st_mode & 0o777 == 0o640


def test_hard_link_and_open_file_see_new_content():
    Path("first").write_bytes(b"previous")
    os.link("first", "second")
    write_bytes("first", b"new")
    assert Path("second").read_bytes() == b"new"
    with tempfile.NamedTemporaryFile() as file:
        write_bytes(file.name, b"new")
        assert file.read() == b"new"


def test_interrupt_keeps_previous_content():
    def write_half():
        with guard_write("file") as target:
            Path(target).write_bytes(b"half")
            raise KeyboardInterrupt

    Path("file").write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert os.listdir() == ["file"]
    assert Path("file").read_bytes() == b"previous"


def test_other_destinations_are_unchanged():
    os.mkfifo("pipe")
    for destination in ["pipe", os.devnull, ".", "missing/file", "missing/", io.BytesIO(), None]:
        with guard_write(destination) as target:
            assert target is destination


def test_file_object_keeps_earlier_writes():
    with open("file", "wb") as file:
        write_bytes(file, b"a")
        write_bytes(file, b"b")
    with open("file", "ab") as file:
        write_bytes(file, b"c")
    assert Path("file").read_bytes() == b"abc"
