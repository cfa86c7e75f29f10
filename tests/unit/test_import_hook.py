"""A callback runs once, after the import that succeeds."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from nbdist.system.import_hook import call_after_import


def test_callbacks_survive_search_and_failed_import(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    calls = []
    call_after_import("hooked_module", lambda module: calls.append(module.value))
    call_after_import("hooked_module", lambda module: calls.append(-module.value))
    assert importlib.util.find_spec("hooked_module") is None
    (tmp_path / "hooked_module.py").write_text("import os\nvalue = int(os.environ['HOOKED'])")
    importlib.invalidate_caches()
    assert importlib.util.find_spec("hooked_module")
    with pytest.raises(KeyError):
        importlib.import_module("hooked_module")
    monkeypatch.setenv("HOOKED", "1")
    module = importlib.reload(importlib.import_module("hooked_module"))
    del sys.modules["hooked_module"]
    assert calls == [1, -1]
    assert type(module.__loader__) is SourceFileLoader
