"""The two outcomes of a failed trigger: a rejection, which changes nothing, and a fault, handled by the policy."""

from contextlib import suppress
from enum import Enum, StrEnum
from traceback import format_exception, format_tb

from msgspec import Struct

from towpath._util.errors import TowpathError, reraise_if_signal
from towpath._util.text import check_name, sanitize_text
from towpath.expressions.jsonlogic import EvaluationError


class EngineFaultType(StrEnum):
    """The category of a `Fault`, and its default error code."""

    UNEXPECTED_TOKEN_STATE = "UNEXPECTED_TOKEN_STATE"
    CONDITION_EVALUATION_FAILED = "CONDITION_EVALUATION_FAILED"
    INVARIANT_VIOLATION = "INVARIANT_VIOLATION"
    UNKNOWN = "UNKNOWN"


class FaultPolicy(StrEnum):
    """What a `Fault` stops."""

    FAIL = "FAIL"
    """The instance becomes FAILED."""
    INCIDENT = "INCIDENT"
    """Only the token stops, with an incident that can be retried."""


class Refused(TowpathError):
    """The call was rejected, and the instance is unchanged."""


class StaleTrigger(Refused):
    """The ticket is consumed or unknown, or its node does not accept this type of trigger."""

    type = EngineFaultType.UNEXPECTED_TOKEN_STATE


class Fault(TowpathError):
    """A failure that the definition does not handle. The `FaultPolicy` decides what it stops.

    Args:
        message: The cause, for operators.
        type: The category.
        code: The error code of the incident or the failed instance. It defaults to the name of `type`.
        traceback: The formatted traceback of the exception that caused it.
    """

    def __init__(
        self,
        message: str,
        type: EngineFaultType = EngineFaultType.UNKNOWN,
        *,
        code: str | None = None,
        traceback: str | None = None,
    ) -> None:
        super().__init__(message)
        self.type = type
        self.code = code or type.value
        self.traceback = traceback


class EngineFault(Struct, frozen=True, kw_only=True):
    """The argument of an error handler: the `error` as it was raised, and the token and node where that happened."""

    type: EngineFaultType
    instance_id: str
    token_id: str | None = None
    node_id: str | None = None
    error: BaseException


def as_fault(error: BaseException) -> Fault:
    """Convert `error` to a `Fault`. An exception from a signal handler is re-raised, because no node caused it."""
    reraise_if_signal(error)
    if type(error) is Fault and type(error.code) is str:
        return error
    if isinstance(error, Fault):
        # A subclass need not have called `Fault.__init__`.
        fault_type = getattr(error, "type", None)
        fault = Fault(get_error_text(error), code=get_error_code(error), traceback=getattr(error, "traceback", None))
        fault.type = fault_type if isinstance(fault_type, EngineFaultType) else EngineFaultType.UNKNOWN
        return fault
    if isinstance(error, EvaluationError):
        return Fault(get_error_text(error), EngineFaultType.CONDITION_EVALUATION_FAILED)
    if isinstance(error, TowpathError):
        return Fault(get_error_text(error))
    return Fault(describe_error(error), traceback=describe_traceback(error))


def summarize_failure(code: str, node_id: str | None) -> str:
    """Return the message for an outbox event. The failure's own message may quote a variable or a credential."""
    location = f" at node {node_id!r}" if node_id else ""
    return f"{code}{location}; the instance has the cause"


def get_error_code(error: BaseException) -> str:
    """Return `error.code` as text, or the name of the error's class if the code is missing or is not a valid name."""
    with suppress(BaseException):
        code = error.code  # type: ignore[attr-defined]
        if isinstance(code, Enum):
            code = code.value if isinstance(code.value, str) else code.name
        return check_name(str(code) if type(code) is int else code, "an error code")
    return type(error).__name__


def get_error_text(error: object) -> str:
    """Return `str(error)` as storable text, or an empty string if `__str__` raises."""
    with suppress(BaseException):
        return sanitize_text(str(error))
    return ""


def describe_error(error: BaseException) -> str:
    """Return the class name and the message of `error` as storable text, even if its `__str__` raises."""
    text = get_error_text(error)
    return sanitize_text(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def describe_traceback(error: BaseException) -> str:
    """Return the traceback, or only its frames if an attribute of the exception, such as `__notes__`, raises."""
    with suppress(BaseException):
        return sanitize_text("".join(format_exception(error)), 20_000)
    with suppress(BaseException):
        return sanitize_text("".join([*format_tb(error.__traceback__), describe_error(error)]), 20_000)
    return describe_error(error)
