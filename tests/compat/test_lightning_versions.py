"""The private method with which Lightning's loggers select their `version_N` directory."""

import importlib

import pytest

from nbdist.compat.lightning_versions import LOGGER_CLASS_NAMES, reserve_versions


@pytest.mark.parametrize(("module_name", "class_name"), LOGGER_CLASS_NAMES.items())
def test_loggers_select_distinct_versions(module_name, class_name, tmp_path):
    module = importlib.import_module(module_name)
    logger_class = getattr(module, class_name)
    with reserve_versions(module):
        assert [logger_class(tmp_path).version for _ in range(2)] == [0, 1]
    assert [logger_class(tmp_path).version for _ in range(2)] == [2, 2]
