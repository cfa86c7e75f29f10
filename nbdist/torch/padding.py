"""What `reduce_loss` shares with a loop that pads its last step, as Lightning's does here."""

from dataclasses import dataclass


@dataclass
class StepState:
    """The step that this rank is in. The loop resets the fields."""

    is_padding: bool = False
    """Whether the batch repeats another rank's samples."""
    has_reduced_loss: bool = False
    """Whether `reduce_loss` has weighted a loss by its item count."""


current_step = StepState()
