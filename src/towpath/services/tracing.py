"""OpenTelemetry spans. OpenTelemetry is not imported until a tracer provider exists.

Spans hold names, IDs and codes, but no error message, since a message can quote a variable.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

lazy from opentelemetry import context, trace
lazy from opentelemetry.context import Context
lazy from opentelemetry.trace import (
    NoOpTracerProvider,
    ProxyTracerProvider,
    Span,
    SpanKind,
    StatusCode,
    TracerProvider,
    get_tracer_provider,
)
lazy from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from towpath._util.logs import log
from towpath.core.changes import Changes
from towpath.core.instance import TERMINAL_STATES, Instance
from towpath.engine.requests import caller_trace

type _CommitCallback = Callable[[Changes], None]
type Annotate = Callable[[Mapping[str, str]], None]
"""Adds attributes to the span of a call."""

_NS_PER_MS = 1_000_000


class Tracing:
    def __init__(self, provider: TracerProvider | None = None) -> None:
        self._provider = provider
        self.recorder: SpanRecorder | None = None
        """None while tracing is off."""

    def trace_call(self, verb: str, subject: str) -> AbstractContextManager[Annotate]:
        """Open the span of a call. Instances that are started inside it store its trace context."""
        recorder = self._get_recorder()
        return recorder.trace_call(verb, subject) if recorder else nullcontext(lambda attributes: None)

    def continuing(self, traceparent: str | None, tracestate: str | None = None) -> AbstractContextManager[None]:
        """Calls inside it join the trace of these W3C headers, unless they are malformed or a span is open already."""
        recorder = self._get_recorder()
        return recorder.continue_trace(traceparent, tracestate) if recorder and traceparent else nullcontext()

    def wrap_commit_callback(self, on_commit: _CommitCallback, now_ms: Callable[[], int]) -> _CommitCallback:
        """With tracing off, return `on_commit` itself, so that a commit pays nothing."""
        if (recorder := self._get_recorder()) is None:
            return on_commit

        def record_changes(changes: Changes) -> None:
            on_commit(changes)
            recorder.record_changes(changes, now_ms())

        return record_changes

    def _get_recorder(self) -> SpanRecorder | None:
        if self.recorder is None and (provider := self._provider or _find_global_provider()):
            self.recorder = SpanRecorder(provider)
        return self.recorder


def _find_global_provider() -> TracerProvider | None:
    # An application that has configured a provider has imported this module.
    if "opentelemetry.trace" not in sys.modules:
        return None
    provider = get_tracer_provider()
    return None if isinstance(provider, ProxyTracerProvider | NoOpTracerProvider) else provider


class SpanRecorder:
    def __init__(self, provider: TracerProvider) -> None:
        self._tracer = provider.get_tracer("towpath")
        # The application's propagator is not used: stored context must have one format and no baggage.
        self._propagator = TraceContextTextMapPropagator()

    @contextmanager
    def trace_call(self, verb: str, subject: str) -> Iterator[Annotate]:
        with self._use_span(f"{verb} {subject}", None, SpanKind.PRODUCER, {}) as span:
            headers: dict[str, str] = {}
            self._propagator.inject(headers)
            try:
                with caller_trace.set((headers.get("traceparent"), headers.get("tracestate"))):
                    yield span.set_attributes
            except Exception as error:
                _mark_failed(span, type(error).__name__)
                raise

    @contextmanager
    def continue_trace(self, traceparent: str, tracestate: str | None) -> Iterator[None]:
        with ExitStack() as stack:
            if not trace.get_current_span().get_span_context().is_valid:
                remote = self._extract_context(traceparent, tracestate, context.get_current())
                stack.callback(context.detach, context.attach(remote))
            yield

    def trace_attempt(
        self, instance: Instance, node_id: str, task_type: str, attempt_number: int
    ) -> AbstractContextManager[Span]:
        attributes: dict[str, str | int] = _build_instance_attributes(instance) | {
            "towpath.node.id": node_id,
            "towpath.task.type": task_type,
            "towpath.job.attempt": attempt_number,
        }
        return self._use_span(f"task {task_type}", self._get_parent_context(instance), SpanKind.CONSUMER, attributes)

    @staticmethod
    def set_attempt_outcome(span: Span, is_cancelled: bool, error_type: str | None) -> None:
        if is_cancelled:
            span.set_attribute("towpath.job.withdrawn", True)
        elif error_type:
            _mark_failed(span, error_type)

    def record_changes(self, changes: Changes, now_ms: int) -> None:
        instance = changes.instance
        for token in changes.opened_incidents:
            if incident := token.incident:
                name, attributes = f"incident {token.position_node_id}", {"towpath.node.id": token.position_node_id}
                self._record_span(name, instance, attributes, incident.code, incident.opened_ms, now_ms)
        if instance.state in TERMINAL_STATES and changes.base_state not in TERMINAL_STATES:
            name, state = f"instance {instance.origin.definition_id}", {"towpath.instance.state": instance.state.value}
            code = instance.error.code if instance.error else None
            self._record_span(name, instance, state, code, instance.origin.created_ms, now_ms)

    def _record_span(
        self, name: str, instance: Instance, attributes: dict[str, str], code: str | None, from_ms: int, now_ms: int
    ) -> None:
        """Record a span that has already ended. `from_ms` can come from another process's clock."""
        with _log_span_errors():
            span = self._tracer.start_span(
                name,
                self._get_parent_context(instance),
                attributes=_build_instance_attributes(instance) | attributes,
                start_time=min(from_ms, now_ms) * _NS_PER_MS,
            )
            if code:
                _mark_failed(span, code)
            span.end(now_ms * _NS_PER_MS)

    @contextmanager
    def _use_span(
        self, name: str, parent: Context | None, kind: SpanKind, attributes: dict[str, str | int]
    ) -> Iterator[Span]:
        span: Span = trace.INVALID_SPAN
        with _log_span_errors():
            span = self._tracer.start_span(name, parent, kind, attributes)
        reset_token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield span
        finally:
            context.detach(reset_token)
            with _log_span_errors():
                span.end()

    def _get_parent_context(self, instance: Instance) -> Context:
        """The current context is not used, since it belongs to the code that opened the app or caused this commit."""
        return self._extract_context(instance.origin.traceparent, instance.origin.tracestate, Context())

    def _extract_context(self, traceparent: str | None, tracestate: str | None, base: Context) -> Context:
        headers = {"traceparent": traceparent, "tracestate": tracestate}
        return self._propagator.extract({name: value for name, value in headers.items() if value}, base)


def _build_instance_attributes(instance: Instance) -> dict[str, str | int]:
    origin = instance.origin
    attributes: dict[str, str | int] = {
        "towpath.instance.id": instance.id,
        "towpath.definition.id": origin.definition_id,
        "towpath.definition.version": origin.definition_version,
    }
    if origin.parent:
        attributes |= {"towpath.parent.id": origin.parent.instance_id, "towpath.root.id": origin.parent.root_id}
    return attributes


def _mark_failed(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


@contextmanager
def _log_span_errors() -> Iterator[None]:
    """The SDK propagates a sampler's exception, which must not fail a job or a commit."""
    try:
        yield
    except Exception:
        log.exception("cannot record a span")
