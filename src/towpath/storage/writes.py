"""Conditional writes: rows that a commit stores only if their preconditions hold."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from towpath.core.changes import Changes
from towpath.storage.database import Row

type Rows = list[tuple[str, Row]]
"""Rows to write, each with the name of the statement that writes it."""


class Check(Struct, frozen=True, gc=False):
    """A kind of precondition. `query` receives keys, and returns (last element of the key, value) for each match."""

    query: str
    is_exclusive: bool = False
    """Whether a write changes the checked value, so that it holds only for the first write of a transaction."""
    lock_query: str | None = None
    """Runs before `query`, with the same keys. It guards a check for absence, which has no row to lock."""
    runs_last: bool = False
    """Whether `query` reads rows that are guarded by the row lock of another check, which must therefore run first."""


class Precondition(Struct, frozen=True, gc=False):
    """Holds if `check` returns `expected` for `key`. If `expected` is None, it holds if there is no match."""

    check: Check
    key: tuple[str | int | None, ...]
    expected: str | int | None


class CommitCondition(Protocol):
    """What a request adds to the commit of its step, such as the check of a job's fence."""

    @property
    def preconditions(self) -> Sequence[Precondition]: ...

    @property
    def rows(self) -> Sequence[tuple[str, Row]]:
        """Read after the step has been applied."""


class ConditionalWrite(Struct, gc=False):
    """Rows that are written only if all `preconditions` hold, independently of the transaction's other writes."""

    preconditions: list[Precondition]
    rows: Rows
    changes: Changes | None = None
    """The changes that `rows` store, from which the commit updates the counters."""

    def extend(self, condition: CommitCondition) -> None:
        self.preconditions += condition.preconditions
        self.rows += condition.rows
