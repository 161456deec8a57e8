"""Whatever application code raises ends in a retry, a boundary event or an incident."""

import asyncio
import signal
import sys
from dataclasses import dataclass
from enum import Enum

import pytest

import towpath as tp
from tests.support.flows import (
    build_boundary_definition,
    build_event,
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from towpath.core.faults import as_fault

TWO_ATTEMPTS = tp.Retry(attempts=2, delay=0.001)
BASE_EXCEPTIONS = [KeyboardInterrupt, SystemExit, GeneratorExit, asyncio.CancelledError]


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit

    @property
    def __notes__(self):
        raise KeyboardInterrupt


@dataclass
class Declined(tp.TaskError):
    code: object = "DECLINED"


class NoCode(tp.TaskError):
    message = UnprintableError()

    def __init__(self):
        pass


class Reason(Enum):
    EXPIRED = 1


@pytest.fixture
def app():
    return tp.App("memory://")


def build_handler(kind, error_type, calls):
    def raise_error():
        calls.append(kind)
        raise error_type()

    async def raise_in_coroutine():
        await asyncio.sleep(0)
        raise_error()

    async def raise_in_child_task():
        await asyncio.create_task(raise_in_coroutine())

    async def raise_in_to_thread():
        await asyncio.to_thread(raise_error)

    handlers = [raise_error, raise_in_coroutine, raise_in_child_task, raise_in_to_thread]
    return dict(zip(HANDLER_KINDS, handlers, strict=True))[kind]


HANDLER_KINDS = ["thread", "coroutine", "child task", "to_thread"]


@pytest.mark.parametrize("kind", HANDLER_KINDS)
@pytest.mark.parametrize("error_type", [*BASE_EXCEPTIONS, UnprintableError])
async def test_any_exception_is_retried_and_then_is_an_incident(app, kind, error_type):
    calls = []
    app.task("work", retry=TWO_ATTEMPTS)(build_handler(kind, error_type, calls))
    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task()))
        with pytest.raises(tp.RunBlocked, match=f"TASK_FAILED.*{error_type.__name__}"):
            await wait_for_context(run)
    assert len(calls) == 2
    assert asyncio.get_running_loop().get_task_factory() is None


@pytest.mark.parametrize(
    ("error", "expected_code", "expected_message"),
    [
        (Declined(), "DECLINED", ""),
        (Declined(402), "402", ""),
        (Declined(Reason.EXPIRED), "EXPIRED", ""),
        (Declined(None), "Declined", ""),
        (NoCode(), "NoCode", ""),
        (ExceptionGroup("", [ExceptionGroup("", [tp.TaskError("A", "why")]), tp.TaskError("B")]), "A", "why"),
        (BaseExceptionGroup("", [asyncio.CancelledError(), tp.TaskError("A")]), "A", ""),
    ],
)
async def test_business_error_reaches_the_boundary_event_without_a_retry(app, error, expected_code, expected_message):
    @app.task
    async def work():
        raise error

    async with app:
        run = await deploy_and_start(
            app,
            build_boundary_definition(
                build_task(), build_event("ERROR", "host", errorCode="*", resultVariable="error")
            ),
        )
        assert (await wait_for_context(run))["error"] == {"code": expected_code, "message": expected_message}
        assert await list_history_entries(run, "ATTEMPT_FAILED") == []


async def test_group_with_another_failure_is_retried(app):
    async def raise_error(error):
        raise error

    @app.task(retry=TWO_ATTEMPTS)
    async def work(job):
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_error(tp.TaskError("DECLINED")))
            if job.attempt == 1:
                group.create_task(raise_error(OSError("disk")))

    async with app:
        run = await deploy_and_start(
            app,
            build_boundary_definition(
                build_task(), build_event("ERROR", "host", errorCode="DECLINED", resultVariable="error")
            ),
        )
        assert (await wait_for_context(run))["error"]["code"] == "DECLINED"
        [failure] = await list_history_entries(run, "ATTEMPT_FAILED")
    assert "OSError: disk" in failure.detail["traceback"]


async def test_task_factory_of_the_application_still_creates_every_task(app):
    loop, task_names = asyncio.get_running_loop(), []

    def create_task(loop, coroutine, **options):
        task_names.append(options.get("name"))
        return asyncio.Task(coroutine, loop=loop, **options)

    @app.task
    async def work():
        return await asyncio.create_task(asyncio.sleep(0, "done"), name="child")

    loop.set_task_factory(create_task)
    async with app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task(result="result")))) == {
            "result": "done"
        }
    assert "child" in task_names
    assert loop.get_task_factory() is create_task


async def test_argument_conversion_that_exits_is_an_incident(app):
    @dataclass
    class Order:
        def __post_init__(self):
            sys.exit()

    @app.task
    def work(order: Order):
        pass

    async with app:
        with pytest.raises(tp.RunBlocked, match="INVALID_INPUT: SystemExit"):
            await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task()), {"order": {}}))


@pytest.mark.parametrize("kind", HANDLER_KINDS)
@pytest.mark.parametrize("error_type", [*BASE_EXCEPTIONS, UnprintableError])
async def test_subscriber_that_raises_is_retried(app, kind, error_type):
    calls = []
    handler = build_handler(kind, error_type, calls)
    app.on("instance.completed", name="subscriber", retry=TWO_ATTEMPTS)(lambda _: handler())

    async def get_dead_letters():
        return (await app.outbox.events(given_up=True)).items

    async with app:
        await deploy_and_start(app, build_sequence())
        assert len(await wait_until(get_dead_letters)) == 1
    assert len(calls) == 2


@pytest.mark.parametrize("error_type", [*BASE_EXCEPTIONS, UnprintableError])
async def test_notifier_that_raises_stops_no_other_notification(error_type):
    completed_ids = []

    class Notifier(tp.LoggingEngineNotifier):
        def on_instance_transitioned(self, payload):
            raise error_type()

        def on_instance_completed(self, payload):
            completed_ids.append(payload.instance_id)

    async with tp.App("memory://", notifiers=[Notifier()]) as app:
        for instance_id in "ab":
            await deploy_and_start(app, build_sequence(), id=instance_id)
    assert completed_ids == ["a", "b"]


@pytest.mark.parametrize("error_type", [*BASE_EXCEPTIONS, UnprintableError])
async def test_effect_or_node_type_that_raises_is_an_incident(app, error_type):
    @app.effect
    def explode(context):
        raise error_type()

    @app.node_type
    class Exploding(tp.NodeHandler):
        node_type = "EXPLODING"

        def enter(self, step, token, node):
            raise error_type()

    async with app:
        for definition in tp.workflow("effect", tp.effect(explode)), build_sequence(a={"nodeType": "EXPLODING"}):
            with pytest.raises(tp.RunBlocked, match=error_type.__name__):
                await wait_for_context(await deploy_and_start(app, definition))


@pytest.mark.parametrize("handler", [signal.default_int_handler, lambda *_: sys.exit()])
def test_exception_from_a_signal_handler_is_not_a_fault(handler):
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)) as raised:
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(raised.type):
            as_fault(raised.value)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
