"""What a measure asks of a driver, and subject it gets back."""

import re
import sys
from collections.abc import Callable
from typing import Literal

import msgspec


class Load(msgspec.Struct, frozen=True):
    workload: str = "seq10"
    """seqN is N tasks in a row, fanN is N parallel tasks, loopN is one task N times."""
    store: Literal["sqlite", "memory", "postgres"] = "sqlite"
    figure: Literal["steps_per_s", "latency_ms", "flushes", "seconds"] = "steps_per_s"
    in_flight: int = 256
    """Towpath's instances. A peer takes the number that suits it best."""
    plain_handlers: bool = False
    inline: bool = False
    """The builder's dispatcher completes each task at once."""
    threads: int = 0
    """Above 0, that many threads call `app.sync`, in place of `in_flight` tasks."""
    padding_bytes: int = 0
    """The size of one more variable, which no step changes."""
    database: str = ""
    """A SQLite file to use, in place of a new one."""
    round_s: float = 1.0
    rounds: int = 3

    @property
    def shape(self) -> tuple[str, int]:
        """'loop100' gives ('loop', 100)."""
        match = re.fullmatch(r"([a-z]+)([1-9]\d*)", self.workload)
        if not match:
            raise ValueError(f"a workload is a kind and a size, such as seq10, not {self.workload!r}")
        return match[1], int(match[2])


class Result(msgspec.Struct, frozen=True):
    value: float
    setting: str = ""
    """The variant that gave the value."""
    engine: str = ""


def serve(engine: str, run: Callable[[Load], Result]) -> None:
    result = run(msgspec.json.decode(sys.argv[1], type=Load))
    print(msgspec.json.encode(msgspec.structs.replace(result, engine=engine)).decode())


def check(subject: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise RuntimeError(f"the work was not done: {subject}: got {actual!r}, expected {expected!r}")
