import asyncio
from types import SimpleNamespace

import pytest

import towpath as tp


def notify_all(*callbacks):
    notifiers = [SimpleNamespace(on_instance_completed=callback) for callback in callbacks]
    return tp.combine_engine_notifiers(*notifiers).on_instance_completed("payload")


def raise_error(payload):
    raise OSError(payload)


async def test_notifiers_run_concurrently_and_one_error_is_raised_after_all():
    barrier, received = asyncio.Barrier(2), []

    async def wait_at_barrier(payload):
        await barrier.wait()
        received.append(payload)

    with pytest.raises(OSError, match="payload"):
        await notify_all(raise_error, wait_at_barrier, wait_at_barrier, received.append)
    assert received == ["payload"] * 3


async def test_several_errors_are_raised_as_a_group():
    async def raise_error_async(payload):
        raise KeyError(payload)

    with pytest.raises(ExceptionGroup) as raised:
        await notify_all(raise_error, raise_error_async)
    assert [type(error) for error in raised.value.exceptions] == [OSError, KeyError]
