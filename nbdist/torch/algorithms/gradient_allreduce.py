"""The algorithm "gradient_allreduce", which is the default."""

from dataclasses import dataclass

from nbdist.collectives.group import Group

from .base import Algorithm


@dataclass
class GradientAllreduce(Algorithm):
    """The exact mean gradient. All ranks form one averaging group, so the reducer does it all."""

    weights_agree = True
    is_plain_averaging = True

    def _create_groups(self) -> tuple[Group, Group]:
        return self.group, self.group
