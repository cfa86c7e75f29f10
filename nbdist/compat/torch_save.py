"""Patches `torch.save` and `torch.load`, which have no hooks.

`_save` and `_load` are the private functions that have both the archive and the pickle module. An
extra record in the archive is ignored by an unpatched `torch.load`.
"""

import functools
import pickle
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from nbdist.system.import_hook import call_after_import
lazy from nbdist.system.atomic_files import guard_write

_RECORD_NAME = "nbdist_definitions.pkl"


def patch_save(create_pickler_class: Callable[[Callable[[bytes], object]], type]) -> None:
    """Makes `torch.save` safe against concurrent writers, and replaces its default pickler.

    Args:
        create_pickler_class: Takes a function that writes the archive's extra record.
    """

    def substitute_pickler(pickle_module: Any, write_record: Callable[[bytes], object]) -> Any:
        if pickle_module is not pickle:
            return pickle_module
        return SimpleNamespace(Pickler=create_pickler_class(write_record), dump=pickle.dump)

    def patch_module(serialization: Any) -> None:
        original_save = serialization.save
        original_zip_save, original_legacy_save = serialization._save, serialization._legacy_save

        @functools.wraps(original_save)
        def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
            with guard_write(f) as destination:
                original_save(obj, destination, *args, **kwargs)

        def save_zip(obj: object, archive: Any, pickle_module: Any, *args: Any) -> None:
            records: list[bytes] = []
            original_zip_save(
                obj, archive, substitute_pickler(pickle_module, records.append), *args
            )
            for record in records:  # last, since torch may compute the storages' offsets
                archive.write_record(_RECORD_NAME, record, len(record))

        def save_legacy(obj: object, file: Any, pickle_module: Any, *args: Any) -> None:
            original_legacy_save(obj, file, substitute_pickler(pickle_module, len), *args)

        serialization._save, serialization._legacy_save = save_zip, save_legacy
        serialization.save = vars(sys.modules["torch"])["save"] = save

    call_after_import("torch.serialization", patch_module)


def patch_load(create_unpickler_class: Callable[[bytes], type]) -> None:
    """Replaces the default unpickler for an archive that has the extra record, which it is given.

    With `weights_only=True`, the record is not read.
    """

    def patch_module(serialization: ModuleType) -> None:
        original_load = serialization._load

        @functools.wraps(original_load)
        def load_zip(
            zip_file: Any, map_location: Any, pickle_module: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if pickle_module is pickle and zip_file.has_record(_RECORD_NAME):
                unpickler_class = create_unpickler_class(zip_file.get_record(_RECORD_NAME))
                pickle_module = SimpleNamespace(Unpickler=unpickler_class)
            return original_load(zip_file, map_location, pickle_module, *args, **kwargs)

        vars(serialization)["_load"] = load_zip

    call_after_import("torch.serialization", patch_module)
