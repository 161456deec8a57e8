"""The base class of Towpath's exceptions, the exceptions that several layers raise, and signal detection."""

from types import CodeType
lazy import signal
lazy from opcode import opmap


class TowpathError(Exception):
    """The base class of every exception that Towpath raises. The message names the cause."""


class InvalidValue(TowpathError, ValueError):
    """An argument or variable is malformed, has no JSON representation, or exceeds a limit."""


class NotFound(TowpathError, LookupError):
    """The requested instance, definition or other object does not exist."""


class StoreError(TowpathError):
    """The database could not be opened, read or written. No instance fails because of it."""


def reraise_if_signal(error: BaseException) -> None:
    """Re-raise `error` if a signal handler raised it: it asks the process to exit, whatever code it interrupted."""
    if not isinstance(error, KeyboardInterrupt | SystemExit) or (traceback := error.__traceback__) is None:
        return
    handler_codes = {_get_code(signal.getsignal(number)) for number in signal.valid_signals()}
    while traceback.tb_next:
        traceback = traceback.tb_next
        if traceback.tb_frame.f_code in handler_codes:
            raise error
    # The default SIGINT handler has no frame. Its exception starts at an instruction other than `raise`.
    if (
        isinstance(error, KeyboardInterrupt)
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and traceback.tb_frame.f_code.co_code[traceback.tb_lasti] != opmap["RAISE_VARARGS"]
    ):
        raise error


def _get_code(handler: object) -> CodeType | None:
    return getattr(getattr(handler, "func", handler), "__code__", None)
