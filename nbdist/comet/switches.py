"""The SDK's settings, which it reads when it is imported."""

import importlib
import os
import random

SWITCHES = {
    # Without these it contacts outside addresses, even offline.
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_REPORTING": "false",
    "COMET_AUTO_LOG_CO2": "false",
    # Without this it patches torch if it is imported first, and warns otherwise.
    "COMET_DISABLE_AUTO_LOGGING": "1",
}


def import_sdk() -> None:
    """Imports the SDK with the switches that the user has not set, and restores the environment."""
    missing_names, random_state = SWITCHES.keys() - os.environ.keys(), random.getstate()
    os.environ.update({name: SWITCHES[name] for name in missing_names})
    try:
        importlib.import_module("comet_ml")
    finally:
        random.setstate(random_state)  # the import draws a number
        for name in missing_names:
            del os.environ[name]
