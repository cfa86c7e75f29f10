"""The undocumented parts of IPython's `autoreload` that nbdist relies on."""

import importlib
import sys
from pathlib import Path

import pytest
from IPython.extensions.autoreload import ModuleReloader

from nbdist.compat import ipython_autoreload


def test_check_is_reported_with_its_settings(monkeypatch):
    monkeypatch.setattr(ModuleReloader, "check", ModuleReloader.check)  # to restore it
    checks = []
    ipython_autoreload.call_before_autoreload(checks.append)
    reloader = ModuleReloader()
    reloader.check()
    reloader.enabled, reloader.check_all = True, False
    reloader.mark_module_reloadable("first")
    reloader.mark_module_skipped("second")
    reloader.check()
    assert checks == [({"first"}, {"second"}, True, False)]


@pytest.mark.parametrize("is_incremental", [True, False])
def test_reload_updates_existing_function(monkeypatch, tmp_path, is_incremental):
    monkeypatch.syspath_prepend(tmp_path)
    Path("patched.py").write_text(source := "state = []\ndef get_version(): return 1\n")
    module = importlib.import_module("patched")
    function, state = module.get_version, module.state
    Path("patched.py").write_text(source.replace("1", "22"))
    ipython_autoreload.autoreload_module(module, source * is_incremental)
    del sys.modules["patched"]
    assert (function(), module.state is state) == (22, is_incremental)
