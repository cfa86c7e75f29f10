"""Lightning's accelerator "sim", which "auto" selects, as it would a GPU."""

import functools
import importlib

import torch

from nbdist.system.import_hook import call_after_import

from . import device

_PACKAGES = {"SimAccelerator": "lightning.pytorch", "StandaloneSimAccelerator": "pytorch_lightning"}
_CONNECTOR_MODULE = "trainer.connectors.accelerator_connector"


class _AcceleratorMethods:
    def setup_device(self, location):
        device.set_device(location)

    def teardown(self):
        device.empty_cache()

    def get_device_stats(self, location):
        return device.memory_stats(location)

    @staticmethod
    def parse_devices(devices):
        if isinstance(devices, int | str):
            count = int(devices)
            devices = range(device.device_count() if count == -1 else count)
        return [device._resolve_index(index) for index in devices]

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", index) for index in devices]

    @staticmethod
    def name():
        return "sim"

    auto_device_count = staticmethod(device.device_count)
    is_available = staticmethod(device.is_available)


def __getattr__(name):
    """Lets pickle find a class in a process that has not imported Lightning yet."""
    if name not in _PACKAGES:
        raise AttributeError(name)
    importlib.import_module(_PACKAGES[name])
    return globals()[name]


def _patch_connector(class_name, connector):
    bases = _AcceleratorMethods, connector.Accelerator
    globals()[class_name] = accelerator_type = type(class_name, bases, {"__module__": __name__})
    connector.AcceleratorRegistry.register("sim", accelerator_type)
    connector._select_auto_accelerator = lambda: "sim" if device.is_available() else "cpu"
    choose_original = connector._AcceleratorConnector._choose_strategy

    def choose_strategy(self):
        """Lightning would give a single device of an unknown type the CPU's strategy."""
        strategy = choose_original(self)
        if isinstance(strategy, connector.SingleDeviceStrategy):
            return connector.SingleDeviceStrategy(self._parallel_devices[0])
        return strategy

    connector._AcceleratorConnector._choose_strategy = choose_strategy


def register_accelerator():
    for class_name, package in _PACKAGES.items():
        patch = functools.partial(_patch_connector, class_name)
        call_after_import(f"{package}.{_CONNECTOR_MODULE}", patch)
