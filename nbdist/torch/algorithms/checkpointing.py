"""Saves and loads an algorithm's step count and state, as an entry of a `state_dict`."""

import copy
from typing import Any

from .base import Algorithm
from .registry import get_algorithm_name


def get_algorithm_state(algorithm: Algorithm) -> dict[str, Any]:
    """Returns the entry to merge into the optimizer's `state_dict`. Plain averaging has none."""
    if algorithm.is_plain_averaging:
        return {}
    name = get_algorithm_name(type(algorithm))
    return {"algorithm": {"name": name, "steps": algorithm.steps, "state": algorithm.state}}


def load_algorithm_state(algorithm: Algorithm, state_dict: dict[str, Any]) -> None:
    """Loads the entry of `state_dict`. If it is missing or another algorithm's, restarts."""
    saved = state_dict.get("algorithm", {})
    if saved.get("name") == get_algorithm_name(type(algorithm)):
        # Copied before `reset`, since it may be the live `algorithm.state`.
        steps, state = saved["steps"], copy.deepcopy(saved["state"])
    else:
        steps, state = 0, algorithm.copy_initial_state()
    if algorithm.has_background_task:
        # Finishing the task modifies the weights, which may just have been loaded.
        # `change_weights` writes back the copy that it took beforehand.
        algorithm.change_weights(lambda _: algorithm.finish_background_task())
    algorithm.reset()
    algorithm.steps, algorithm.state = steps, state
