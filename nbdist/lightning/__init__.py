"""The Lightning integration. Importing it registers `Trainer(strategy="nbdist")`."""

from .launcher import Interrupted
from .strategy import NbdistStrategy

__all__ = ["Interrupted", "NbdistStrategy"]
