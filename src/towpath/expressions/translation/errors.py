"""The errors and limits of a translation."""

from towpath._util.errors import InvalidValue

MAX_CHARS = 10_000
MAX_DEPTH = 32
MAX_TERMS = 50_000

_DEFAULT_ADVICE = "compute the value in a task and read its result variable"


class Untranslatable(InvalidValue):
    """An expression has no JSONLogic equivalent. The message names the construct and a remedy."""


def create_unsupported_error(construct: str, advice: str = _DEFAULT_ADVICE) -> Untranslatable:
    return Untranslatable(f"{construct} has no translation; {advice}")


def create_limit_error(limit: str) -> Untranslatable:
    return Untranslatable(f"the expression is past the limit of {limit}; simplify it, or {_DEFAULT_ADVICE}")


def create_syntax_error(problem: str, position: int) -> Untranslatable:
    return Untranslatable(f"{problem} at character {position + 1}; correct the expression")
