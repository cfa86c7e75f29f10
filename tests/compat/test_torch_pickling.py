"""Fails when torch changes the private names of nbdist.compat.torch_pickling and torch_save."""

import inspect

import torch

from nbdist.compat.torch_pickling import reduce_compiled_object, reduce_parametrized_module


def test_private_save_and_load_take_pickle_module_third():
    for name in "_save", "_legacy_save", "_load":
        parameters = inspect.signature(getattr(torch.serialization, name)).parameters
        assert list(parameters)[2] == "pickle_module"


def test_parametrized_module_is_rebuilt():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    create_module, arguments, state = reduce_parametrized_module(module)
    rebuilt = create_module(*arguments)
    rebuilt.__setstate__(state)
    assert rebuilt.weight.equal(module.weight)


def test_compiled_function_gives_original_and_options():
    def identity(x):
        return x

    compiled = torch.compile(identity, backend="eager", dynamic=True, recompile_limit=3)
    _, (compiler, original) = reduce_compiled_object(compiled)
    _, (backend, options) = reduce_compiled_object(compiler)
    assert original is identity
    assert (backend.compiler_name, options["dynamic"], options["recompile_limit"]) == (
        "eager",
        True,
        3,
    )
