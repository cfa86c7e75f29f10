"""The colors of plots and tables.

Nothing has a background and every color has medium lightness, to suit light and dark themes.
"""

import colorsys

TEXT_COLOR = "#767d87"
STATUS_COLORS = {
    "finished": "#3b82f6",
    "pruned": "#9b6cf0",
    "failed": "#ef4444",
    "killed": "#ef4444",
    "interrupted": "#d97706",
    "running": "#16a34a",
}
"""As in frontend/src/theme.css."""
GOLDEN_RATIO = (1 + 5**0.5) / 2
"""Its multiples modulo 1 are evenly spread, and have no period."""
_PALETTE = (
    *("#3b82f6", "#e8710a", "#16a34a", "#e5488d", "#9b6cf0"),
    *("#0e9fb0", "#b08c09", "#ef4444", "#b5764f", "#6f9a1c"),
)
_RUN_PALETTE_OFFSET = 4  # so that a plot of runs is not mistaken for a plot of ranks
_color_index_by_run_id: dict[str, int] = {}


def get_rank_color(rank: int) -> str:
    """Ranks beyond the palette get generated colors, since any two may be drawn together."""
    if rank < len(_PALETTE):
        return _PALETTE[rank]
    channels = colorsys.hls_to_rgb(rank * GOLDEN_RATIO % 1, 0.4 + 0.08 * (rank % 3), 0.5)
    return f"#{bytes(round(255 * channel) for channel in channels).hex()}"


def get_run_color(run_id: str) -> str:
    """A run gets the next unused color when it is first drawn, and keeps it in this process."""
    index = _color_index_by_run_id.setdefault(run_id, len(_color_index_by_run_id))
    is_in_palette = index < len(_PALETTE)
    return get_rank_color((index + _RUN_PALETTE_OFFSET) % len(_PALETTE) if is_in_palette else index)
