"""The public API of task handlers, and the conversion of variables to a handler's arguments."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from towpath._util.annotation_checks import check_readable, check_writable
from towpath._util.annotations import get_signature, resolve_annotation, resolve_result_type
from towpath._util.concurrency import compute_backoff_ms
from towpath._util.errors import InvalidValue
from towpath._util.stored_json import TypedCopies
from towpath._util.text import check_name, sanitize_text
from towpath._util.time import to_milliseconds
from towpath._util.type_inspection import format_annotation
from towpath._util.values import copy_value, encode_json, from_json_value
from towpath.core.faults import describe_error, get_error_code, get_error_text
from towpath.services.tracing import Tracing

Duration = str | timedelta | int | float
"""ISO 8601 text, a `timedelta`, or seconds."""


class TaskError(Exception):
    """Raise it in a handler to end the task with a business error. The task is not retried.

    Args:
        code: The error code, which an ERROR boundary event can catch.
        message: A description for people.
    """

    def __init__(self, code: str, message: str = "") -> None:
        super().__init__(f"{code}: {message}" if message else code)
        self.code = check_name(code, "an error code")
        self.message = sanitize_text(str(message))


def find_business_error(error: BaseException) -> tuple[str, str] | None:
    """Return the code and message of a `TaskError`, or of the first in an exception group with no other failure.

    A group with another failure is retried, because a boundary event would hide that failure.
    """
    first_error, stack = None, [error]
    while stack:
        if isinstance(current := stack.pop(), TaskError):
            first_error = current if first_error is None else first_error
        elif isinstance(current, BaseExceptionGroup):
            stack += reversed(current.exceptions)
        elif not isinstance(current, asyncio.CancelledError):
            return None
    if first_error is None:
        return None
    message = None
    with suppress(BaseException):  # A subclass need not have called `TaskError.__init__`.
        message = first_error.message
    return get_error_code(first_error), "" if message is None else get_error_text(message)


@dataclass(frozen=True, kw_only=True)
class Retry:
    """A retry policy of at most `attempts` attempts. The delay starts at `delay` and grows by `factor` to `max_delay`.

    Raises:
        InvalidValue: `attempts` or `factor` is below 1, or a duration is invalid.
    """

    attempts: int = 10
    delay: Duration = "PT1S"
    max_delay: Duration = "PT5M"
    factor: float = 2
    jitter: bool = True
    """Shortens each delay by up to a half, so that jobs that failed together are not retried together."""

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.factor < 1:
            raise InvalidValue(f"attempts and factor must each be at least 1, not {self.attempts} and {self.factor}")
        self.next_delay_ms(0)

    def next_delay_ms(self, attempt: int) -> int | None:
        """Return the delay after the failure of attempt number `attempt`, or None if it was the last."""
        if attempt >= self.attempts:
            return None
        first_ms, max_ms = to_milliseconds(self.delay), to_milliseconds(self.max_delay)
        return round(compute_backoff_ms(attempt, first_ms, max_ms, factor=self.factor, jitter=self.jitter))


class Job:
    """The current attempt of a job. A handler gets it through a parameter that is annotated `Job` or named `job`."""

    __slots__ = (
        "_cancelled",
        "_context",
        "_copies",
        "_escalate",
        "_is_context_shared",
        "_loop_thread_id",
        "attempt",
        "instance_id",
        "key",
        "node_id",
        "payload",
        "saw_cancellation",
    )

    def __init__(
        self,
        key: str,
        attempt: int,
        instance_id: str,
        node_id: str,
        payload: dict[str, Any],
        context: dict[str, Any],
        escalate: Callable[[str, str], None],
        copies: TypedCopies | None = None,
    ) -> None:
        self.key = key
        """The same on every attempt, also after an operator's retry: use it as an idempotency key."""
        self.attempt = attempt
        """The attempt number, starting at 1."""
        self.instance_id = instance_id
        self.node_id = node_id
        self.payload = payload
        self.saw_cancellation = False
        """The handler's thread has read `cancelled` as true, so it may have returned with its work unfinished."""
        self._cancelled, self._loop_thread_id = False, threading.get_ident()
        self._context, self._copies = context, copies
        self._is_context_shared = True
        self._escalate = escalate

    @property
    def cancelled(self) -> bool:
        """Whether the job was cancelled or has timed out. A synchronous handler should check it periodically."""
        if not self._cancelled:
            return False
        if threading.get_ident() not in (self._loop_thread_id, threading.main_thread().ident):
            self.saw_cancellation = True
        return True

    @cancelled.setter
    def cancelled(self, cancelled: bool) -> None:
        self._cancelled = cancelled

    @property
    def context(self) -> dict[str, Any]:
        """The variables as they were when this attempt began. It is a copy, made when first read."""
        if self._is_context_shared:
            self._context, self._is_context_shared = copy_value(self._context, self._copies), False
        return self._context

    def escalate(self, code: str, message: str = "") -> None:
        """Trigger the task's ESCALATION boundary event for `code`, with `message`. The handler continues."""
        self._escalate(code, message)


class Task:
    """A registered handler and its options."""

    def __init__(
        self,
        task_type: str,
        function: Callable[..., Any],
        retry: Retry,
        timeout: Duration | None,
        concurrency: int | None = None,
        tracing: Tracing | None = None,
    ) -> None:
        if concurrency is not None and concurrency < 1:
            raise InvalidValue(f"the concurrency of {task_type!r} must be at least 1, not {concurrency}")
        self.concurrency = concurrency
        self.task_type = check_name(task_type, "a task type")
        self.function = function
        self.retry = retry
        self.tracing = tracing or Tracing()
        self.timeout_s = None if timeout is None else to_milliseconds(timeout) / 1000
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.job_parameter: str | None = None
        self._has_var_keyword = False
        self._parameters: list[tuple[str, Any, bool]] | None = None
        self.result_type: Any = Any
        """The return annotation, which declares the sets, bytes and non-string keys in a result."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidValue(f"the handler of {task_type!r} is a generator, so calling it would do nothing")
        for parameter in get_signature(function).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
                raise InvalidValue(
                    f"parameter {parameter.name!r} of the handler of {task_type!r} cannot be filled by name"
                )
        self.check_annotations()

    def check_annotations(self) -> None:
        """Raise `InvalidValue` for an annotation that cannot work. One with a name that is not defined yet is skipped.

        A parameter that has a default is skipped too, because it may never get a variable.
        """
        signature = get_signature(self.function)
        annotations = {name: item.annotation for name, item in signature.parameters.items() if _is_required(item)}
        for name, annotation in (annotations | {"return": signature.return_annotation}).items():
            if annotation is signature.empty:
                continue
            try:
                resolved = resolve_annotation(self.function, annotation, {}, may_import=False)
            except Exception:
                continue  # The first call resolves it with imports, and reports a failure.
            self._check_annotation(name, resolved)

    def _check_annotation(self, name: str, annotation: Any) -> None:
        """`name` is that of a parameter, or `return`."""
        try:
            if name == "return":
                check_writable(annotation)
            elif annotation is not Job:
                check_readable(annotation)
        except NameError:
            pass
        except TypeError as error:
            subject = "the return annotation" if name == "return" else f"the annotation of parameter {name!r}"
            raise InvalidValue(
                f"{subject} of the handler of {self.task_type!r}, {format_annotation(annotation)}, "
                f"is not supported: {error}"
            ) from None

    def build_arguments(self, variables: dict[str, Any], copies: TypedCopies | None = None) -> dict[str, Any]:
        """Return copies of the variables that the handler's parameters name, converted to their annotated types."""
        if self._parameters is None:
            self._parameters = self._read_signature()
        arguments = copy_value(variables, copies) if self._has_var_keyword else {}
        for name, annotation, required in self._parameters:
            if name in variables:
                if type(annotation) is _UnresolvedAnnotation:
                    raise InvalidValue(annotation.message)
                value = variables[name]
                arguments[name] = (
                    value
                    if type(value) is annotation and annotation in _IMMUTABLE_TYPES
                    else from_json_value(value, annotation, name, copies)
                )
            elif required:
                raise InvalidValue(f"the handler of {self.task_type!r} needs the variable {name!r}, which is absent")
        return arguments

    def list_required_parameters(self) -> list[str]:
        """Return the variables that the handler requires, or none while an annotation cannot be resolved yet."""
        try:
            return [name for name, _, required in self._read_signature() if required]
        except InvalidValue:
            return []

    def measure_arguments(self, variables: dict[str, Any]) -> int:
        """Return the size as JSON of the variables that a running handler holds."""
        if self._parameters is not None and not (self._has_var_keyword or self.job_parameter):
            variables = {name: variables.get(name) for name, _, _ in self._parameters}
        return len(encode_json(variables))

    def _read_signature(self) -> list[tuple[str, Any, bool]]:
        """It runs at the first call, when the names that the annotations refer to have been defined."""
        parameters, signature = [], get_signature(self.function)
        self.result_type = resolve_result_type(self.function)
        self._check_annotation("return", self.result_type)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._has_var_keyword = True
            elif (annotation := self._resolve_parameter_type(parameter)) is Job or (
                name == "job" and annotation is Any
            ):
                self.job_parameter = name
            elif type(annotation) is _UnresolvedAnnotation and parameter.default is parameter.empty:
                raise InvalidValue(annotation.message)
            else:
                parameters.append((name, annotation, parameter.default is parameter.empty))
        return parameters

    def _resolve_parameter_type(self, parameter: inspect.Parameter) -> Any:
        if parameter.annotation is parameter.empty:
            return Any
        try:
            return resolve_annotation(self.function, parameter.annotation, {"Job": Job})
        except Exception as error:
            return _UnresolvedAnnotation(
                f"cannot resolve the annotation of parameter {parameter.name!r} of the handler of {self.task_type!r} "
                f"({describe_error(error)}); define or import its names at run time"
            )


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD


@dataclass(frozen=True)
class _UnresolvedAnnotation:
    """A variable cannot be converted for this parameter, so the handler can run only with the parameter's default."""

    message: str


_IMMUTABLE_TYPES = (int, str, float, bool)
