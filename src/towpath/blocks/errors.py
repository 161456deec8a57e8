"""Errors that identify a block by the call and source line that created it."""

import functools
import inspect
import reprlib
from collections.abc import Callable
from pathlib import Path

from towpath._util.errors import InvalidValue
from towpath.model.diagnostics import InvalidDefinition, ValidationError, ValidationErrorCode as Code


class InvalidBlock(InvalidDefinition):
    """Raised for a block that cannot be built. Each message in `errors` begins with the block's call and line."""

    def __str__(self) -> str:
        more = f" (and {len(self.errors) - 1} more)" if len(self.errors) > 1 else ""
        return self.errors[0].message + more


class InvalidConditionArgument(InvalidValue):
    """An argument that must be a condition is text or another constant."""


def build_block_error(origin: str, text: str, code: Code = Code.INVALID_DOCUMENT) -> InvalidBlock:
    return InvalidBlock([ValidationError(code=code, message=f"{origin}: {text}")])


def format_origin(call: str, subject: object = None) -> str:
    """Return text such as `task('ship') at shop.py:12`, for the nearest stack frame outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    line = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
    return f"{call}({repr(subject[:80]) if isinstance(subject, str) else '...'}){line}"


def locate_errors[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `function` so that an `InvalidValue` becomes an `InvalidBlock` that names the call and its line."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except InvalidValue as error:
            subject = next((argument for argument in args[:2] if isinstance(argument, str)), None)
            code = Code.INVALID_CONDITION if isinstance(error, InvalidConditionArgument) else Code.INVALID_DOCUMENT
            raise build_block_error(format_origin(function.__name__, subject), str(error), code) from None

    return checked


def build_type_error(parameter: str, expected: str, value: object) -> InvalidValue:
    return InvalidValue(f"{parameter} must be {expected}, not {reprlib.repr(value)}")
