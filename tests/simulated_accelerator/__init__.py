"""A strict simulated accelerator: device type "sim", with the collective library "simccl".

Its tensors are plain `torch.Tensor`s, and its kernels are the CPU's, run synchronously. Importing
this package does not import torch. Activation is permanent, so never activate it in pytest itself.

Example:
    subprocess.run([sys.executable, "train.py"], env=os.environ | get_environment())
"""

import os
import sys
from pathlib import Path

DEVICE_COUNT_VARIABLE = "SIM_DEVICE_COUNT"


def get_environment(device_count: int = 4) -> dict[str, str]:
    """Returns the variables with which `import torch` activates the simulator in any process."""
    package = Path(__file__).resolve().parent
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = dict.fromkeys([*inherited, str(package / "autoload"), str(package.parent)])
    return {"PYTHONPATH": os.pathsep.join(paths), DEVICE_COUNT_VARIABLE: str(device_count)}


def activate() -> None:
    """Registers the device with torch. It must precede the process's first backward pass."""
    import torch  # noqa: F401 (may call this function through the entry point)

    if "torch.sim" in sys.modules:
        return
    from . import collectives, kernels, lightning_accelerator, runtime

    kernels.register_kernels()  # first, or it would take `is_pinned` for one of the CPU's kernels
    runtime.register_device()
    collectives.register_backend()
    lightning_accelerator.register_accelerator()
