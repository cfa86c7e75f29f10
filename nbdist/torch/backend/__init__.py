"""nbdist as a torch.distributed backend. Importing this package registers it."""

from .registration import init

__all__ = ["init"]
