"""Renders the ranks' profiles as static HTML and as text.

The HTML has only inline styles that JupyterLab keeps in an untrusted notebook. Boxes have their own
colors for both fill and text, so they are legible in any theme.
"""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from nbdist.protocol.profiles import FrameKind, ProfileNode, RankProfile
from nbdist.system.rank_format import format_ranks

from ..formatting import abbreviate_text, format_duration

type Profiles = Mapping[int, RankProfile]

_KIND_COLORS: dict[FrameKind, str] = {
    "user": "#9ecbf5",
    "library": "#d3d7dc",
    "collective": "#ffb870",
}
_KIND_NAMES: dict[FrameKind, str] = {
    "user": "your code",
    "library": "libraries",
    "collective": "collectives",
}
_MAX_EXPANDED_RANK_COUNT = 4
_MAX_BOX_COUNT = 3000  # over all ranks
_MIN_BOX_FRACTION = 0.003
_MAX_TEXT_ROW_COUNT = 40
_MIN_TEXT_FRACTION = 0.02
_MAX_TEXT_LABEL_LENGTH = 60
_BOX_STYLE = (
    "height:18px;line-height:18px;margin:0 1px 1px 0;text-indent:3px;color:#111;"
    "overflow:hidden;white-space:nowrap;text-overflow:ellipsis"
)


def render_profiles(profiles: Profiles, ranks: Sequence[int]) -> dict[str, str]:
    """Returns a MIME bundle. `ranks` are the job's, of which some may have sent no profile."""
    profiles = dict(sorted(profiles.items()))
    notes = []
    if missing_ranks := set(ranks) - profiles.keys():
        notes = [f"No profile from {format_ranks(missing_ranks)}: dead, or still in the cell."]
    if not any(profile.seconds for profile in profiles.values()):
        return {"text/plain": "\n".join(["The cell was too short to profile.", *notes])}
    return {
        "text/html": _render_html(profiles, notes),
        "text/plain": "\n".join([*_format_lines(profiles), *notes]),
    }


def _select_expanded_ranks(profiles: Profiles) -> list[int]:
    """The ranks that spent least and most in collectives: the stragglers, and those they delay."""
    ranks = sorted(profiles, key=lambda rank: profiles[rank].seconds_by_kind.get("collective", 0))
    count = _MAX_EXPANDED_RANK_COUNT // 2
    return sorted({*ranks[:count], *ranks[-count:]})


def _list_seconds(nodes: Sequence[ProfileNode]) -> Iterator[float]:
    for node in nodes:
        yield node.seconds
        yield from _list_seconds(node.children)


def _compute_threshold(roots: Sequence[ProfileNode], max_count: int, min_seconds: float) -> float:
    """Returns the seconds that at most `max_count` nodes exceed, or `min_seconds` if larger."""
    return max([min_seconds, *sorted(_list_seconds(roots), reverse=True)[max_count:]])


def _describe_rank(rank: int, profile: RankProfile) -> str:
    fraction = profile.seconds_by_kind.get("collective", 0) / (profile.seconds or 1)
    return f"rank {rank}: {format_duration(profile.seconds)}, {fraction:.0%} in collectives"


def _render_html(profiles: Profiles, notes: list[str]) -> str:
    """One bar for each rank, and then their flame graphs, all on one time scale."""
    max_seconds = max(profile.seconds for profile in profiles.values())
    expanded_ranks = _select_expanded_ranks(profiles)
    bars, graphs = [], []
    for rank, profile in profiles.items():
        totals = [
            ProfileNode(name, f"rank {rank}", kind, profile.seconds_by_kind.get(kind, 0))
            for kind, name in _KIND_NAMES.items()
        ]
        bars.append(
            f'<div style="clear:both;float:left;width:60px;line-height:18px">rank {rank}</div>'
            f'<div style="overflow:hidden">{_render_boxes(totals, max_seconds, profile, 0)}</div>'
        )
        threshold = _compute_threshold(
            profile.roots, _MAX_BOX_COUNT // len(profiles), max_seconds * _MIN_BOX_FRACTION
        )
        boxes = _render_boxes(profile.roots, max_seconds, profile, threshold)
        graphs.append(
            f'<details{" open" * (rank in expanded_ranks)} style="margin-top:8px">'
            f"<summary>{_describe_rank(rank, profile)}</summary>"
            f'<div style="overflow:hidden">{boxes}</div></details>'
        )
    content = "".join([*bars, *graphs, *(f"<div>{note}</div>" for note in notes)])
    # MathJax would typeset the text between two dollar signs.
    classes = "nbdist-profile tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="font-size:12px">{content}</div>'


def _render_boxes(
    nodes: Sequence[ProfileNode], parent_seconds: float, profile: RankProfile, threshold: float
) -> str:
    """Returns adjacent columns, each with a node's box above the columns of its children."""
    columns = []
    for node in nodes:
        if node.seconds <= threshold:
            continue
        label = abbreviate_text(node.label, 200)
        share = f"{format_duration(node.seconds)}, {node.seconds / profile.seconds:.1%}"
        title = escape(f"{label}\n{node.location}\n{share}")
        width = int(1e4 * node.seconds / parent_seconds) / 100  # rounded down, or a row could wrap
        columns.append(
            f'<div style="float:left;width:{width}%"><div title="{title}" '
            f'style="{_BOX_STYLE};background-color:{_KIND_COLORS[node.kind]}">{escape(label)}</div>'
            f"{_render_boxes(node.children, node.seconds, profile, threshold)}</div>"
        )
    return "".join(columns)


def _format_lines(profiles: Profiles) -> Iterator[str]:
    """One tree, with a column of seconds for each expanded rank."""
    yield from (_describe_rank(rank, profile) for rank, profile in profiles.items())
    ranks = _select_expanded_ranks(profiles)
    min_seconds = _MIN_TEXT_FRACTION * max(profile.seconds for profile in profiles.values())
    root_lists = [profiles[rank].roots for rank in ranks]
    threshold = max(
        _compute_threshold(roots, _MAX_TEXT_ROW_COUNT, min_seconds) for roots in root_lists
    )
    yield "".join(f"{f'rank {rank}':>10}" for rank in ranks)
    yield from _format_rows(root_lists, threshold, "  ")


def _format_rows(
    node_lists: list[list[ProfileNode]], threshold: float, indent: str
) -> Iterator[str]:
    """`node_lists` has the children of one call path on each rank."""
    tables = [{(node.label, node.location): node for node in nodes} for nodes in node_lists]
    keys = {key: None for table in tables for key in table if table[key].seconds > threshold}
    for key in keys:
        nodes = [table.get(key) for table in tables]
        columns = "".join(f"{node.seconds:8.2f} s" if node else f"{'-':>10}" for node in nodes)
        label = abbreviate_text(key[0], _MAX_TEXT_LABEL_LENGTH)
        location = f" ({abbreviate_text(key[1], _MAX_TEXT_LABEL_LENGTH)})" if key[1] else ""
        yield f"{columns}{indent}{label}{location}"
        children = [node.children if node else [] for node in nodes]
        yield from _format_rows(children, threshold, f"{indent} ")
