"""The transport between the ranks of one host.

The core's `Channel` implements `GroupTransport` on a region of a shared file. This module sizes
those regions and opens channels on them.
"""

from nbdist.core import Channel, RankStateTable

from ..segments import round_up_to_pages
from .base import GroupLayout

# One for the calls that two ranks make together, one for messages in each direction, and one on
# which they agree on a stop point.
_CHANNELS_PER_PAIR = 4
STOP_CHANNEL_INDEX = 3


class HostFileLayout:
    """The regions of a host's shared file: rank state table, world channel, and pair channels.

    Any two ranks of the host can therefore communicate without setup, which is how they create
    further groups.
    """

    def __init__(self, world_size: int, local_size: int) -> None:
        self.world_offset = round_up_to_pages(RankStateTable.get_required_bytes(world_size))
        self._pairs_offset = self.world_offset + round_up_to_pages(get_channel_bytes(local_size))
        self._pair_bytes = round_up_to_pages(get_channel_bytes(2))
        self.nbytes = self.get_pair_offset(0, local_size, 0)  # where one more rank's would start

    def get_pair_offset(self, low: int, high: int, channel_index: int) -> int:
        """Returns the offset of a channel between the local ranks `low` < `high`."""
        pair_index = high * (high - 1) // 2 + low
        region_index = pair_index * _CHANNELS_PER_PAIR + channel_index
        return self._pairs_offset + region_index * self._pair_bytes


def get_channel_bytes(rank_count: int) -> int:
    return Channel.get_required_bytes(rank_count)


def open_channel(layout: GroupLayout, state_table: RankStateTable, fd: int, offset: int) -> Channel:
    """Opens the channel of a group's local ranks, which must all pass the same file region."""
    local_ranks = layout.local_ranks
    return Channel(fd, offset, state_table, local_ranks, local_ranks.index(layout.rank))
