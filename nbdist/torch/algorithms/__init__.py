"""The values of `DistributedOptimizer(algorithm=...)`. Their rules and names are Bagua's.

To add an algorithm:

1. Copy `bytegrad.py` if it changes how gradients are exchanged, or `decentralized.py` if it acts
   around the optimizer's step. `base.py` documents every method that it can override.
2. Add its name and class to `ALGORITHMS` in `registry.py`.
3. Add its rule to tests/ranks/simulation.py, a case to tests/ranks/test_algorithms.py, and a row to
   docs/algorithms.md.

Each algorithm has one module, whose path users' pickles contain. `exchanges.py` and
`quantisation.py` hold the collectives that several share, and `checkpointing.py` saves their state.
"""

from .base import Algorithm
from .quantisation import dequantise, quantise, quantised_mean

__all__ = ["Algorithm", "dequantise", "quantise", "quantised_mean"]
