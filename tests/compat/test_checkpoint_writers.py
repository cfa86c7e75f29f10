"""The functions that `compat.checkpoint_writers` patches. Importing their modules would be slow."""

import ast
import importlib.util
from pathlib import Path

import pytest

from nbdist.compat.checkpoint_writers import WRITERS


def parse_definition(module_name, qualified_name):
    package, *path = module_name.split(".")
    directory = Path(importlib.util.find_spec(package).origin).parent
    node = ast.parse(directory.joinpath(*path).with_suffix(".py").read_text())
    for name in qualified_name.split("."):
        [node] = [child for child in node.body if getattr(child, "name", None) == name]
    return node


@pytest.mark.parametrize(("module_name", "qualified_name"), WRITERS)
def test_writer_is_defined(module_name, qualified_name):
    assert isinstance(parse_definition(module_name, qualified_name), ast.FunctionDef)


def test_transformers_names_checkpoint_and_writes_state_last():
    function = parse_definition("transformers.trainer", "Trainer._save_checkpoint")
    source = ast.unparse(function)
    assert [argument.arg for argument in function.args.args] == ["self", "model", "trial"]
    assert "{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}" in source
    assert "self._get_output_dir(trial=trial)" in source
    assert source.index("TRAINER_STATE_NAME") > source.rindex("self._save_")
