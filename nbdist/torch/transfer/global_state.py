"""torch's global state in a rank's process, which a restarted job must find as it was."""

from typing import NamedTuple

import torch.distributed as dist

from nbdist.system import partial_jobs
from nbdist.system.torch_settings import TorchSettings

from ..backend.implicit_group import init_implicit_group, is_default_group_implicit
from .replicated import initialize_process_group


class TorchState(NamedTuple):
    """The settings, the generators and the default process group."""

    settings: TorchSettings
    is_group_implicit: bool
    backend: str | None

    @classmethod
    def capture_state(cls) -> TorchState:
        has_group = dist.is_initialized() and not partial_jobs.excluded_ranks
        backend = str(dist.get_backend()) if has_group else None
        return cls(TorchSettings.capture_state(), is_default_group_implicit(), backend)

    def restore_state(self) -> None:
        if self.is_group_implicit:
            init_implicit_group()
        elif self.backend:
            initialize_process_group(self.backend)
        self.settings.restore_settings()
        self.settings.restore_generators()
