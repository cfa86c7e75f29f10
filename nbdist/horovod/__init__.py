"""Horovod's API on nbdist: replace `import horovod.torch as hvd` by `import nbdist.horovod as hvd`.

Horovod dictates the public names and signatures.
"""

from nbdist.torch import SyncBatchNorm as SyncBatchNorm

from . import compression as compression
from .broadcasts import *  # noqa: F403
from .capabilities import *  # noqa: F403
from .compression import Compression as Compression
from .gather import *  # noqa: F403
from .matching import HorovodInternalError as HorovodInternalError
from .reductions import *  # noqa: F403
from .scatter import *  # noqa: F403
from .state import *  # noqa: F403
from .synchronization import *  # noqa: F403
from .training import *  # noqa: F403
