import asyncio
import gc
import weakref

import pytest

import towpath as tp

pytestmark = pytest.mark.parametrize("bus_class", [tp.InMemEventBus, tp.BlinkerEventBus])


def raise_error(*_):
    raise OSError("broken handler")


async def test_sync_and_async_handlers_run_in_order(bus_class):
    bus, received = bus_class(), []

    async def append_async(payload):
        await asyncio.sleep(0)
        received.append(payload)

    bus.on_any(lambda *event: received.append(event))
    bus.on("a", append_async)
    for number in range(20):
        bus.on("a", lambda _, number=number: received.append(number))
    await bus.emit("a", "x")
    await bus.emit("b", "y")
    assert received == ["x", *range(20), ("a", "x"), ("b", "y")]


async def test_unsubscribing_removes_one_subscription_even_during_an_emit(bus_class):
    bus, received = bus_class(), []
    unsubscribe = bus.on("a", received.append)
    bus.on("a", lambda _: unsubscribe())
    bus.on("a", received.append)
    bus.on_any(lambda *event: received.append(event))()
    await bus.emit("a", 1)
    await bus.emit("a", 2)
    assert received == [1, 1, 2]


async def test_handler_error_is_logged_or_reported_and_does_not_stop_others(bus_class, caplog):
    errors, received = [], []
    for on_error, is_logged in [
        (lambda name, error: errors.append((name, str(error))), 0),
        (None, 1),
        (raise_error, 1),
    ]:
        caplog.clear()
        bus = bus_class(on_subscriber_error=on_error)
        bus.on("a", raise_error)
        bus.on("a", received.append)
        await bus.emit("a", 1)
        assert len(caplog.records) == is_logged
    assert (errors, received) == ([("a", "broken handler")], [1, 1, 1])


async def test_wait_for_subscribes_before_it_is_awaited(bus_class):
    bus = bus_class()
    first, even, broken = bus.wait_for("a"), bus.wait_for("a", lambda n: n % 2 == 0), bus.wait_for("a", raise_error)
    for number in range(1, 5):
        await bus.emit("a", number)
    assert (await first, await even, type(broken.exception())) == (1, 2, OSError)


async def test_cancelled_wait_for_is_garbage_collected(bus_class):
    bus = bus_class()
    waiting = weakref.ref(bus.wait_for("a"))
    waiting().cancel()
    await asyncio.sleep(0)
    gc.collect()
    assert waiting() is None


async def test_notifier_emits_under_the_documented_event_names(bus_class):
    bus, received = bus_class(), []
    bus.on_any(lambda *event: received.append(event))
    notifier = tp.combine_engine_notifiers(tp.create_event_bus_engine_notifier(bus))
    await notifier.on_task_dispatched(1)
    await notifier.on_instance_transitioned(2)
    await notifier.on_instance_completed(3)
    assert received == [("task.dispatched", 1), ("instance.transitioned", 2), ("instance.completed", 3)]
