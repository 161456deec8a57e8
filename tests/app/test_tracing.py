import asyncio
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased
from opentelemetry.trace import StatusCode

import towpath as tp
from tests.support.connections import begin_dbapi
from tests.support.flows import (
    TIMEOUT_S,
    build_graph,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
    wait_until,
)

TRACE_ID, SPAN_ID = 0xAB << 120 | 1, 0xCD << 56 | 2
TRACEPARENT = f"00-{TRACE_ID:032x}-{SPAN_ID:016x}-01"
FLOW = build_sequence(step=build_task())


class Recorder:
    def __init__(self, **options):
        self.provider, self._exporter = TracerProvider(shutdown_on_exit=False, **options), InMemorySpanExporter()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def app(self, url="memory://", handler=lambda: None, **options):
        app = tp.App(url, tracer_provider=self.provider, **options)
        app.task("work", retry=tp.Retry(attempts=2, delay=0))(handler)
        return app

    def all(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def one(self, name):
        (span,) = self.all(name)
        return span

    def lineage(self, span):
        """Return the names of the span and its ancestors."""
        above = [other for other in self.all() if span.parent and other.context.span_id == span.parent.span_id]
        assert all(other.context.trace_id == span.context.trace_id for other in above)
        return [span.name, *(self.lineage(above[0]) if above else [])]


@pytest.fixture
def spans():
    return Recorder()


def failure(span):
    assert (span.status.status_code is StatusCode.ERROR) == ("error.type" in span.attributes)
    return span.attributes.get("error.type")


@pytest.mark.parametrize("is_async", [True, False])
async def test_handlers_own_spans_descend_from_the_caller(spans, is_async):
    def blocking():
        with spans.span("query"):
            pass

    async def awaiting():
        blocking()

    async with spans.app(handler=awaiting if is_async else blocking) as app:
        with spans.span("request"):
            run = await deploy_and_start(app, FLOW, id="order-1")
        await wait_for_context(run)
        version = (await app.deployments())[0].version
    assert spans.lineage(spans.one("query")) == ["query", "task work", "start flow", "request"]
    assert spans.lineage(spans.one("instance flow")) == ["instance flow", "start flow", "request"]
    assert spans.one("instance flow").attributes["towpath.instance.state"] == "SUCCEEDED"
    assert spans.one("start flow").attributes["towpath.instance.id"] == "order-1"
    assert spans.one("task work").attributes == {
        "towpath.instance.id": "order-1",
        "towpath.definition.id": "flow",
        "towpath.definition.version": version,
        "towpath.node.id": "step",
        "towpath.task.type": "work",
        "towpath.job.attempt": 1,
    }
    assert not any(map(failure, spans.all()))


async def test_trace_survives_a_restart_and_reaches_children(spans, db_url):
    children = {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "flow"}] * 2}}
    async with spans.app(db_url, work=False) as app:
        await app.deploy(FLOW)
        with app.settings.tracing.continuing(TRACEPARENT, "vendor=7"):
            await deploy_and_start(app, build_sequence("parent", first=build_task(), children=children), id="top")
    later = Recorder()
    async with later.app(db_url) as app:
        await wait_for_context(app.run("top"))
    start = spans.one("start parent")
    assert (start.context.trace_id, start.parent.span_id) == (TRACE_ID, SPAN_ID)
    assert sorted(span.name for span in later.all()) == [*["instance flow"] * 2, "instance parent", *["task work"] * 3]
    assert {(s.context.trace_id, s.parent.span_id, s.context.trace_state["vendor"]) for s in later.all()} == {
        (TRACE_ID, start.context.span_id, "7")
    }
    assert [span.attributes.get("towpath.parent.id") for span in later.all("task work")] == [None, "top", "top"]


async def test_repeated_start_from_another_trace_is_the_same_start(spans):
    async with spans.app(work=False) as app:
        runs = [await deploy_and_start(app, FLOW, id="once") for _ in range(2)]
        assert [run.created for run in runs] == [True, False]
        app.session().start_work()
        await wait_for_context(runs[1])
    first, second = spans.all("start flow")
    assert spans.one("task work").context.trace_id == first.context.trace_id != second.context.trace_id


def test_blocking_and_queued_starts_each_keep_their_caller(spans, db_url):
    app = spans.app(db_url)
    with spans.span("opener"):
        app.sync.deploy(FLOW)
    with app.sync:
        with spans.span("view"):
            direct = app.sync.start("flow")
        with spans.span("transaction"), begin_dbapi(db_url) as connection:
            queued = app.sync.start("flow", transaction=connection)
        for run in (direct, queued):
            run.result(TIMEOUT_S)
    callers = {span.attributes["towpath.instance.id"]: spans.lineage(span)[1:] for span in spans.all("task work")}
    assert callers == {direct.id: ["start flow", "view"], queued.id: ["start flow", "transaction"]}


@pytest.mark.parametrize(("verb", "kind"), [("send", "MESSAGE"), ("signal", "SIGNAL")])
async def test_instance_that_a_message_or_signal_starts_follows_its_sender(spans, verb, kind):
    start = {"nodeType": "START", "config": {"triggerType": kind, f"{kind.lower()}Name": "go"}}
    async with spans.app() as app:
        await app.deploy(build_graph("flow", {"start": start, "step": build_task()}, ["start", "step", "end"]))
        await getattr(app, verb)("go")
        await wait_until(lambda: spans.all("instance flow"))
    assert spans.lineage(spans.one("task work")) == ["task work", f"{verb} go"]


async def test_untraced_start_does_not_join_the_trace_that_opened_the_worker(spans, sqlite_url):
    async with tp.App(sqlite_url, work=False) as app:
        await deploy_and_start(app, FLOW, id="plain")
    with spans.span("opener"):
        async with spans.app(sqlite_url) as app:
            await wait_for_context(app.run("plain"))
    assert [spans.one(name).parent for name in ("task work", "instance flow")] == [None, None]


@pytest.mark.parametrize(
    ("error", "attempts", "code"),
    [(ValueError, ["ValueError"] * 2, "TASK_FAILED"), (lambda text: tp.TaskError("NO", text), ["NO"], "NO")],
)
async def test_failures_are_marked_without_their_text(spans, error, attempts, code):
    def work(card):
        raise error(card)

    async with spans.app(handler=work) as app:
        run = await deploy_and_start(app, FLOW, {"card": "secret"})
        with pytest.raises(tp.RunBlocked, match="secret"):
            await wait_for_context(run)
        await run.cancel("secret")
        with pytest.raises(tp.AlreadyStarted):
            await app.start("flow", {"card": "another secret"}, id=run.id)
    tried = [(span.attributes["towpath.job.attempt"], failure(span)) for span in spans.all("task work")]
    assert tried == list(enumerate(attempts, 1))
    assert failure(spans.one("incident step")) == code
    assert [failure(span) for span in spans.all("start flow")] == [None, "AlreadyStarted"]
    assert spans.one("instance flow").attributes["towpath.instance.state"] == "CANCELLED"
    assert "secret" not in "".join(span.to_json() for span in spans.all())


async def test_job_that_cannot_begin_is_an_incident_each_time(spans):
    async with spans.app(handler=lambda absent: None) as app:
        run = await deploy_and_start(app, FLOW)
        await wait_until(lambda: spans.all("incident step"))
        await run.retry()
        await wait_until(lambda: len(spans.all("incident step")) == 2)
    assert [failure(span) for span in spans.all("incident step")] == ["INVALID_INPUT"] * 2


async def test_failed_instance_is_marked(spans):
    async with spans.app() as app:
        nodes = {"end": {"nodeType": "END", "config": {"errorCode": "REJECTED"}}}
        with pytest.raises(tp.RunFailed):
            await wait_for_context(await deploy_and_start(app, build_graph("flow", nodes, ["start", "end"])))
    assert failure(spans.one("instance flow")) == "REJECTED"


async def test_cancelled_attempt_is_not_a_failure(spans):
    async def work():
        await asyncio.Event().wait()

    async with spans.app(handler=work) as app:
        await (await deploy_and_start(app, FLOW)).cancel()
    assert spans.one("task work").attributes["towpath.job.withdrawn"] is True
    assert failure(spans.one("task work")) is None


async def test_unsampled_caller_gives_no_spans_and_a_malformed_header_a_new_trace(spans):
    async with spans.app() as app:
        with app.settings.tracing.continuing(TRACEPARENT[:-1] + "0"):
            await wait_for_context(await deploy_and_start(app, FLOW))
        assert spans.all() == []
        with app.settings.tracing.continuing("00-nonsense", "=,="):
            await wait_for_context(await deploy_and_start(app, FLOW))
    assert spans.one("start flow").parent is None


def test_header_does_not_replace_the_span_of_an_instrumented_server(spans):
    with spans.span("server") as server, spans.app().settings.tracing.continuing(TRACEPARENT):
        assert trace.get_current_span() is server


async def test_sampler_that_raises_stops_nothing(caplog):
    class Broken(TraceIdRatioBased):
        def should_sample(self, *_, **__):
            raise RuntimeError

    spans = Recorder(sampler=Broken(1))
    async with spans.app(handler=lambda: 7) as app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(step=build_task(result="got")))) == {
            "got": 7
        }
    assert "cannot record a span" in caplog.text


def test_opentelemetry_is_unused_until_the_application_sets_a_provider():
    program = f"""
import sys, towpath as tp

def run():
    app = tp.App("memory://")
    app.task("work")(lambda: None)
    with app.sync:
        app.sync.deploy({FLOW!r})
        app.sync.start("flow").result()
    return app

run()
print([name for name in sys.modules if name.startswith("opentelemetry")])

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
print(run().settings.tracing.recorder is not None)

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=lambda s: s.name + ";")))
trace.set_tracer_provider(provider)
run()
"""
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    modules, traced, names = lines.splitlines()
    assert (modules, traced, sorted(names.split(";")[:-1])) == (
        "[]",
        "False",
        ["instance flow", "start flow", "task work"],
    )
