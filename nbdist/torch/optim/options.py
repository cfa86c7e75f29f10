"""The validated options of `DistributedOptimizer`."""

from dataclasses import dataclass
from numbers import Integral

import torch

_COMPRESSED_DTYPES = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class AveragingOptions:
    """When and in which dtype gradients are averaged. Pickles store the fields by name."""

    compression: str | None
    backward_passes_per_step: int
    average_aggregated_gradients: bool

    def __post_init__(self) -> None:
        if self.compression not in _COMPRESSED_DTYPES:
            raise ValueError(
                f'compression must be "fp16", "bf16" or None, got {self.compression!r}'
            )
        pass_count: object = self.backward_passes_per_step
        if not isinstance(pass_count, Integral) or int(pass_count) < 1:
            raise ValueError(
                f"backward_passes_per_step must be an integer >= 1, got {pass_count!r}"
            )
        if self.average_aggregated_gradients not in (True, False):
            raise TypeError(
                "average_aggregated_gradients must be True or False, "
                f"got {self.average_aggregated_gradients!r}"
            )

    @property
    def compressed_dtype(self) -> torch.dtype | None:
        return _COMPRESSED_DTYPES[self.compression]
