"""Joins the offline archives of a run that had one writer after another."""

import json
import shutil
from pathlib import Path
from zipfile import ZipFile, is_zipfile

_MESSAGES_NAME = "messages.json"  # a line for each message
_METADATA_NAME = "experiment.json"


def has_messages(path: Path) -> bool:
    """False for the empty archive that the SDK creates when an experiment starts."""
    if not is_zipfile(path):
        return False
    with ZipFile(path) as archive:
        return _MESSAGES_NAME in archive.namelist()


def merge_archives(first_path: Path, second_path: Path, output_path: Path) -> Path:
    """Writes the messages, tags and assets of both archives to `output_path`, and returns it."""
    with (
        ZipFile(first_path) as first,
        ZipFile(second_path) as second,
        ZipFile(output_path, "w", first.getinfo(_MESSAGES_NAME).compress_type) as output,
    ):
        old, new = (json.loads(archive.read(_METADATA_NAME)) for archive in (first, second))
        tags = list(dict.fromkeys([*old["tags"], *new["tags"]]))
        output.writestr(
            _METADATA_NAME, json.dumps(old | {"tags": tags, "stop_time": new["stop_time"]})
        )
        for name in {*first.namelist(), *second.namelist()} - {_METADATA_NAME}:
            with output.open(name, "w", force_zip64=True) as target:
                for archive in first, second:
                    if name in archive.namelist():  # an asset's random name is in only one
                        with archive.open(name) as source:
                            shutil.copyfileobj(source, target)
    return output_path
