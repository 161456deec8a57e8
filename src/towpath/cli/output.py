"""All output of the commands. It is escaped here, so that users' text cannot send control sequences to a terminal."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any
lazy import shlex

lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.segment import Segment, Segments
lazy from rich.style import Style

from towpath._util.text import escape_unprintable, sanitize_text
from towpath._util.time import format_instant
from towpath._util.values import encode_json
lazy from towpath.presentation.json_forms import to_wire
lazy from towpath.storage.listings import Page

_PASSWORD = re.compile(r"(postgres[\w+]{0,20}:/+[^:/\s]*:).*(?=@)|(\bpassword=)[^&\s]+")


def print_line(line: str = "") -> None:
    print(escape_unprintable(line))


def print_error(line: str) -> None:
    """Print to stderr. Passwords are masked, because an error can quote a misplaced or misspelled database URL."""
    print(escape_unprintable(_PASSWORD.sub(r"\1\2***", line)), file=sys.stderr)


def print_result(json: bool, value: object, *lines: str) -> None:
    """Print `value` if `json` is set, and otherwise `lines`."""
    if json:
        write_json(value)
    else:
        for line in lines:
            print_line(line)


def write_json(value: object) -> None:
    write_document(encode_json(to_wire(value)).decode() + "\n")


def write_document(text: str) -> None:
    """Write JSON or XML, which has its own escaping, as UTF-8 regardless of the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def format_value(value: Any, max_chars: int = 200) -> str:
    return sanitize_text(encode_json(value).decode(), max_chars)


def format_time(ms: int) -> str:
    return format_instant(ms - ms % 1000)


def print_table(rows: Sequence[Sequence[str]], styles: Sequence[str] = (), indent: str = "") -> None:
    """Print aligned columns, with a style for each row. Cells are never wrapped or truncated, so IDs can be copied."""
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    segments = []
    for row, style in zip(cells, styles or [""] * len(cells), strict=True):
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        segments += [Segment(indent + line.rstrip(), Style.parse(style)), Segment.line()]
    Console().print(Segments(segments), crop=False)


def print_section(title: str, rows: Sequence[Sequence[str]], styles: Sequence[str] = ()) -> None:
    """Print a table under `title`, unless `rows` is empty."""
    if rows:
        print_table([[""], [title]], ["", "bold"])
        print_table(rows, styles, indent="  ")


def print_page[T](
    page: Page[T],
    json: bool,
    headings: list[str],
    format_row: Callable[[T], list[str]],
    empty_message: str,
    get_style: Callable[[T], str] = lambda _: "",
) -> None:
    """Print one page of a listing. Hints go to stderr, so that a pipe receives only the table."""
    if json:
        write_json(page)
        return
    if page.items:
        print_table([headings, *map(format_row, page.items)], ["bold", *map(get_style, page.items)])
    elif not page.next_cursor:
        print_error(empty_message)
    if page.next_cursor:
        print_error(f"For the next page, add --cursor {shlex.quote(page.next_cursor)}")
