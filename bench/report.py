"""The outcome of a benchmark, and its output formats."""

import csv
import operator
from pathlib import Path
from typing import Any, Literal

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.drivers.protocol import Result

_COLUMNS = ("name", "measure", "Towpath", "peer", "ratio", "goal", "met")
_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Goal(msgspec.Struct, frozen=True):
    """A bound on the ratio, or on Towpath's own value if there is no peer."""

    comparison: Literal["at least", "at most", "under"]
    bound: float


class Outcome(msgspec.Struct, frozen=True):
    unit: str
    towpath: Result
    peer: Result | None = None
    goal: Goal | None = None
    inverse: bool = False
    """The ratio is the peer's figure over Towpath's, so that a shorter time reads as "times as fast"."""

    @property
    def ratio(self) -> float | None:
        if not self.peer:
            return None
        return self.peer.value / self.towpath.value if self.inverse else self.towpath.value / self.peer.value

    @property
    def met(self) -> bool | None:
        if not self.goal:
            return None
        return _COMPARISONS[self.goal.comparison](self.ratio if self.peer else self.towpath.value, self.goal.bound)

    def merge_best(self, other: Outcome) -> Outcome:
        """Each side's better figure: other work on the machine can only slow one down."""
        pick, value = max if self.unit.endswith("/s") else min, operator.attrgetter("value")
        peer = self.peer and other.peer and pick(self.peer, other.peer, key=value)
        return msgspec.structs.replace(self, towpath=pick(self.towpath, other.towpath, key=value), peer=peer)


class Row(msgspec.Struct, frozen=True):
    name: str
    measure: str
    outcome: Outcome | None = None
    skipped: str | None = None
    error: str | None = None

    @property
    def failed(self) -> bool:
        return bool(self.error) or (self.outcome is not None and self.outcome.met is False)

    def to_json(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(self)
        outcome = fields.pop("outcome")
        return fields | (outcome | {"ratio": self.outcome.ratio, "met": self.outcome.met} if self.outcome else {})

    def format_cells(self) -> list[str]:
        if not (outcome := self.outcome):
            return [
                self.name,
                self.measure,
                self.error or self.skipped,
                "",
                "",
                "",
                "ERROR" if self.error else "skipped",
            ]
        peer, goal = outcome.peer, outcome.goal
        return [
            self.name,
            self.measure,
            _format_value(outcome.towpath.value, outcome.unit, outcome.towpath.setting),
            _format_value(peer.value, outcome.unit, peer.engine, peer.setting) if peer else "",
            f"{outcome.ratio:.2f} x" if peer else "",
            f"{goal.comparison} {goal.bound:g} {'x' if peer else outcome.unit}" if goal else "",
            {True: "yes", False: "NO", None: ""}[outcome.met],
        ]


def _format_value(value: float, unit: str, *notes: str) -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    note = "; ".join(filter(None, notes))
    return f"{number} {unit} ({note})" if note else f"{number} {unit}"


def _format_baseline(outcome: Outcome | None, baseline: dict[str, str] | None) -> str:
    """Format the baseline's ratio if it has a peer, because a ratio depends less on the machine than a value does."""
    if not (outcome and baseline):
        return ""
    if not baseline["peer"]:
        return _format_value(float(baseline["towpath"]), outcome.unit)
    ratio = float(baseline["towpath"]) / float(baseline["peer"])
    return f"{1 / ratio if outcome.inverse else ratio:.2f} x"


def print_table(rows: list[Row]) -> None:
    with Path(__file__).with_name("baseline.csv").open(encoding="utf-8") as file:
        baselines = {baseline["name"]: baseline for baseline in csv.DictReader(file)}
    table = Table(*_COLUMNS, "baseline", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(Text, row.format_cells()), _format_baseline(row.outcome, baselines.get(row.name)))
    Console(width=None if Console().is_terminal else 160).print(table)


def print_markdown(rows: list[Row]) -> None:
    for cells in [_COLUMNS, ["---"] * len(_COLUMNS), *(row.format_cells() for row in rows)]:
        print(f"| {' | '.join(cells)} |")


def print_json(rows: list[Row]) -> None:
    print(msgspec.json.format(msgspec.json.encode([row.to_json() for row in rows])).decode())
