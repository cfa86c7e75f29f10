"""Copies a trained model from rank 0 into the kernel's model, in place."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from nbdist.compat.torch_storage import get_non_persistent_buffer_names


@dataclass
class ModelState:
    """A model's tensors and new submodules. Every field is keyed by the submodule's path."""

    new_modules: dict[str, nn.Module]
    """Submodules that the job added or replaced, for example in `setup` or `configure_model`."""
    tensors: dict[str, dict[str, Tensor]]
    """Each submodule's direct parameters and buffers, by name."""
    extra_states: dict[str, Any]
    """The results of `get_extra_state`."""
    non_persistent_buffer_names: dict[str, set[str]]

    @classmethod
    def capture_state(cls, model: nn.Module, initial_modules: dict[str, nn.Module]) -> Self:
        """`initial_modules` is the result of `get_modules_by_path` from before the job."""
        modules = get_modules_by_path(model)
        return cls(
            new_modules={
                path: module
                for path, module in modules.items()
                if initial_modules.get(path) is not module
            },
            tensors={path: _get_direct_tensors(module) for path, module in modules.items()},
            extra_states={
                key.rpartition(".")[0]: value
                for key, value in model.state_dict().items()
                if key.rpartition(".")[2] == "_extra_state"
            },
            non_persistent_buffer_names={
                path: get_non_persistent_buffer_names(module) for path, module in modules.items()
            },
        )

    def restore_state(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Updates the tensors of `model` in place, since the user may hold references to them.

        Returns:
            For each tensor of this state, the corresponding tensor of `model`.
        """
        for path, module in self.new_modules.items():
            parent_path, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent_path), name, module)
        targets: dict[Tensor, Tensor] = {}
        for path, tensors in self.tensors.items():
            module = model.get_submodule(path)
            for name, source in tensors.items():
                existing: Any = targets.get(source, getattr(module, name, None))  # keeps ties
                target = targets[source] = existing if type(existing) is type(source) else source
                target.grad, target.data = None, source.data
                target.requires_grad_(source.requires_grad)
                vars(module).pop(name, None)  # registration fails over a plain attribute
                if isinstance(target, nn.Parameter):
                    module.register_parameter(name, target)
                else:
                    is_persistent = name not in self.non_persistent_buffer_names[path]
                    module.register_buffer(name, target, is_persistent)
        for path, state in self.extra_states.items():
            model.get_submodule(path).set_extra_state(state)
        return targets


def get_modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """A shared submodule appears under each of its paths."""
    return dict(model.named_modules(remove_duplicate=False))


def _get_direct_tensors(module: nn.Module) -> dict[str, Tensor]:
    # Called through the base class, since a subclass may override them to hide frozen tensors.
    return {
        **dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)),
        **dict(nn.Module.named_buffers(module, recurse=False, remove_duplicate=False)),
    }
