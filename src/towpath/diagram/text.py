"""Measures and wraps label text, using estimated character widths of 12-pixel Arial."""

import re
import unicodedata
from math import ceil

from towpath._util.text import escape_unprintable

type Size = tuple[int, int]

LINE_HEIGHT = 14
LABEL_WIDTH, EDGE_LABEL_WIDTH, LABEL_LINES = 90, 130, 4

_CHARACTERS_BY_WIDTH = {
    2.8: "ijl'|",
    3.4: " !,./:;[]\\ftI",
    4.3: '()-r{}`"*',
    6.0: "cksvxyzJ",
    7.0: "<=>+~",
    10.0: "mM",
    12.0: "W@%",
}
_WIDTHS = {character: width for width, group in _CHARACTERS_BY_WIDTH.items() for character in group} | {"w": 8.7}
_WORD_SEGMENT = re.compile(r"[^_./-]*[_./-]+|[^_./-]+")
_NOT_IN_XML = re.compile("[\ufffe\uffff]")


def escape_for_xml(text: str) -> str:
    """Return `text` as one line that is valid in XML, with control characters as escapes such as ``\\x1b``."""
    return _NOT_IN_XML.sub("\ufffd", escape_unprintable(text))


def measure_text(text: str) -> float:
    return sum(_WIDTHS.get(character) or _estimate_width(character) for character in text)


def wrap_text(text: str, width: float, max_lines: int) -> list[str]:
    """Break `text` into at most `max_lines` lines of `width` pixels. Truncated text ends in an ellipsis."""
    lines: list[str] = []
    max_characters = int(width * max_lines) + 1
    for paragraph in text[:max_characters].strip().replace("\r\n", "\n").replace("\t", " ").split("\n"):
        line, line_width = "", 0.0
        for word in escape_for_xml(paragraph).split():
            for index, segment in enumerate(_split_word(word, width)):
                joined = segment if index or not line else " " + segment
                added_width = measure_text(joined)
                if line and line_width + added_width > width:
                    lines.append(line)
                    line, line_width = segment, measure_text(segment)
                else:
                    line, line_width = line + joined, line_width + added_width
        if line:
            lines.append(line)
    if len(lines) > max_lines or (lines and len(text) > max_characters):
        *lines, last = lines[:max_lines]
        while last and measure_text(last + "…") > width:
            last = last[:-1]
        lines.append(last + "…")
    return lines


def measure_label(text: str, width: float = LABEL_WIDTH) -> Size | None:
    """Return the size of an external label. Both dimensions are even, so that its center has integer coordinates."""
    lines = wrap_text(text, width, LABEL_LINES)
    return (2 * ceil(max(map(measure_text, lines)) / 2), LINE_HEIGHT * len(lines)) if lines else None


def _split_word(word: str, width: float) -> list[str]:
    """Split a word that is wider than `width` after punctuation, or into characters if that is not enough."""
    if measure_text(word) <= width:
        return [word]
    return [
        segment for part in _WORD_SEGMENT.findall(word) for segment in (part if measure_text(part) > width else [part])
    ]


def _estimate_width(character: str) -> float:
    if character == "…" or unicodedata.east_asian_width(character) in "WF":
        return 12.5
    if unicodedata.combining(character):
        return 0
    return 8.6 if character.isupper() else 6.7
