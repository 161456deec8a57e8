"""The `app` driver with every span recorded, and handed in batches to an exporter that only counts."""

from collections import Counter
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from bench.drivers import app
from bench.drivers.protocol import Load, Result, check, serve

_SPAN_QUEUE_SIZE = 1_000_000


class _CountingExporter(SpanExporter):
    def __init__(self) -> None:
        self.names: Counter[str] = Counter()

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.names.update(span.name for span in spans)
        return SpanExportResult.SUCCESS


def run(load: Load) -> Result:
    provider, exporter = TracerProvider(), _CountingExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=_SPAN_QUEUE_SIZE))
    trace.set_tracer_provider(provider)
    result = app.run(load)
    provider.shutdown()
    started = exporter.names["start p"]
    check(
        "spans", dict(exporter.names), {"start p": started, "task work": started * load.shape[1], "instance p": started}
    )
    return Result(result.value, "tracing on")


if __name__ == "__main__":
    serve("Towpath", run)
