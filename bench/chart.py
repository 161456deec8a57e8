"""An SVG bar chart of the benchmarks that have another engine as their peer."""

import math
from collections.abc import Sequence
from xml.sax.saxutils import escape

from bench.report import Row

_LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT, _TOP_MARGIN = 440, 400, 26, 44
_TICKS = (1, 2, 5, 10, 20, 50, 100)
_MIN_RATIO = 0.5


def _get_x(ratio: float) -> float:
    share = math.log(max(ratio, _MIN_RATIO) / _MIN_RATIO) / math.log(_TICKS[-1] / _MIN_RATIO)
    return round(_LABEL_WIDTH + _BAR_WIDTH * min(share, 1), 1)


def render_chart(rows: Sequence[Row]) -> str:
    against_peers = [
        (row.measure, outcome)
        for row in rows
        if (outcome := row.outcome) and outcome.peer and outcome.peer.engine not in ("", "Towpath")
    ]
    width, height = _LABEL_WIDTH + _BAR_WIDTH + 60, _TOP_MARGIN + _ROW_HEIGHT * len(against_peers) + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        '<text x="12" y="22" font-size="14">Times as fast as the peer, on a logarithmic scale. '
        "A black mark is the goal.</text>",
    ]
    for tick in _TICKS:
        parts.append(f'<path d="M{_get_x(tick)} {_TOP_MARGIN - 6}V{height - 28}" stroke="#ddd"/>')
        parts.append(f'<text x="{_get_x(tick)}" y="{height - 12}" text-anchor="middle">{tick}</text>')
    for number, (title, outcome) in enumerate(against_peers):
        y, end, goal = (
            _TOP_MARGIN + _ROW_HEIGHT * number,
            _get_x(outcome.ratio),
            outcome.goal and _get_x(outcome.goal.bound),
        )
        color = "#c2680e" if outcome.met is False else "#2b6cb0"
        parts.append(f'<text x="{_LABEL_WIDTH - 8}" y="{y + 13}" text-anchor="end">{escape(title)}</text>')
        parts.append(f'<path d="M{_LABEL_WIDTH} {y + 9}H{end}" stroke="{color}" stroke-width="16"/>')
        parts += [f'<path d="M{goal} {y - 2}v22" stroke="#000" stroke-width="2"/>'] if goal else []
        parts.append(f'<text x="{max(end, goal or 0) + 6}" y="{y + 13}">{outcome.ratio:.1f}</text>')
    return "\n".join([*parts, "</svg>\n"])
