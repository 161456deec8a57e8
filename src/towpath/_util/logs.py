"""The `towpath` logger, which keeps the text of exceptions out of its records.

An exception's message may quote a variable or a URL with a password, and logs are read and retained more widely than
the database. A record therefore gets the exception's type, code and stack frames.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_tb, walk_tb

from towpath._util.errors import NotFound, StoreError, TowpathError

_MAX_CHAIN_LENGTH = 10


def redact_exception(error: BaseException) -> str:
    """Describe `error` in one line that has no value of the application."""
    if isinstance(error, StoreError | NotFound):
        return str(error)
    description = type(error).__name__
    if isinstance(error, TowpathError):
        return f"{description} {getattr(error, 'code', '')}".rstrip()
    if frames := list(walk_tb(error.__traceback__)):
        frame, line_number = frames[-1]
        description += f" at {frame.f_code.co_filename}:{line_number}"
    return description


def _format_redacted_traceback(error: BaseException | None) -> str:
    sections: list[str] = []
    while error is not None and len(sections) < _MAX_CHAIN_LENGTH:
        # Source lines are left out, because a `raise` statement may spell out a credential.
        frames = "".join(frame.partition("\n")[0] + "\n" for frame in format_tb(error.__traceback__))
        sections.append(f"Traceback (most recent call last):\n{frames}{redact_exception(error)}")
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return "\nCaused by:\n".join(sections)


def _redact_record(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple):
        record.args = tuple(redact_exception(arg) if isinstance(arg, BaseException) else arg for arg in record.args)
    if record.exc_info:
        record.exc_text, record.exc_info = _format_redacted_traceback(record.exc_info[1]), None
    return True


log = logging.getLogger("towpath")
log.addFilter(_redact_record)
# A logger's filters do not apply to the records of its children.
server_log = log.getChild("server")
server_log.addFilter(_redact_record)


@contextmanager
def suspend_redaction() -> Iterator[None]:
    """Log exceptions in full, for a command that prints the instance's variables to the terminal anyway."""
    log.removeFilter(_redact_record)
    try:
        yield
    finally:
        log.addFilter(_redact_record)
