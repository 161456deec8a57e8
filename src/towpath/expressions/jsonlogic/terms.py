"""The compiled form of a rule, its errors, and the cost limit of one evaluation."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct

from towpath._util.errors import InvalidValue, TowpathError
from towpath._util.text import abbreviate

# Work is counted in bytes copied. The other costs are set so that a unit of each takes about as long.
WORK_PER_VALUE_BYTE = 64
WORK_PER_ITEM = 8
WORK_PER_TERM = 32

_FREE_INTEGER_BITS = 64
_FREE_DECIMAL_DIGITS = 38
_MAX_DESCRIBED_VARIABLES = 5


class CostMeter(Struct):
    """The remaining budget of one evaluation. A size limit is not enough, because nested loops need not build data."""

    value_bytes: int
    remaining_work: float

    def charge(self, work: int) -> None:
        self.remaining_work -= work
        if self.remaining_work < 0:
            raise InvalidValue(
                f"the rule takes more work than the limit of {self.value_bytes:,} bytes (value_bytes) allows"
            )

    def charge_scan(self, value: Any) -> None:
        """Charge for scanning a string or a long number, because a loop may scan the same one in every iteration."""
        if isinstance(value, str):
            self.charge(len(value))
        elif type(value) is Decimal:
            self.charge((len(str(value)) // _FREE_DECIMAL_DIGITS) ** 2)
        elif type(value) is int and (bits := value.bit_length()) > _FREE_INTEGER_BITS:
            self.charge((bits // _FREE_INTEGER_BITS) ** 2)  # Conversion, product and quotient are quadratic.

    def check_size(self, min_bytes: int) -> None:
        if min_bytes > self.value_bytes:
            raise InvalidValue(
                f"the rule builds a value larger than the limit of {self.value_bytes:,} bytes (value_bytes)"
            )


Evaluate = Callable[[Any, CostMeter], Any]
"""Evaluates one term."""


class Term(Struct, frozen=True):
    """One part of a rule: a constant, a list or an operator with its arguments."""

    run: Evaluate
    operator: str | None = None
    arguments: tuple[Term, ...] = ()
    is_constant: bool = False
    value: Any = None
    """The value, if the term is a constant."""
    run_unrounded: Evaluate | None = None
    """For arithmetic, this is `run` without the rounding to a float, so that `1 / 3 * 3` is rounded only once."""

    def walk(self) -> Iterator[Term]:
        pending = [self]
        while pending:
            term = pending.pop()
            yield term
            pending.extend(reversed(term.arguments))


def create_constant(value: Any) -> Term:
    return Term(lambda data, meter: value, is_constant=True, value=value)


def describe_variables(*terms: Term) -> str:
    """Name the variables that `terms` read, for an error message."""
    parts = (part for term in terms for part in term.walk() if part.operator == "var" and part.arguments)
    names = list(dict.fromkeys(abbreviate(part.arguments[0].value) for part in parts if part.arguments[0].value))
    return f" (from {', '.join(names[:_MAX_DESCRIBED_VARIABLES])})" if names else ""


class InvalidRule(InvalidValue):
    """A rule is not valid JSONLogic, whatever the data."""


class EvaluationError(TowpathError):
    """A rule cannot be evaluated for the given data. The message names the variable."""
