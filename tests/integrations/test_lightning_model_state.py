"""`ModelState`, which copies rank 0's model into the kernel's."""

import copy

import torch
from torch import nn

from nbdist.lightning.model_state import ModelState, get_modules_by_path


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def test_buffer_with_extra_state_suffix_is_restored_as_tensor():
    model = nn.Sequential(Counter())
    model.register_buffer("decoder_extra_state", torch.zeros(1))
    trained = copy.deepcopy(model)
    trained.decoder_extra_state += 1
    trained[0].count = 2
    ModelState.capture_state(trained, get_modules_by_path(trained)).restore_state(model)
    assert (model.decoder_extra_state.item(), model[0].count) == (1, 2)
