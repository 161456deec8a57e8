import asyncio
import threading

from tests.support.flows import TIMEOUT_S
from towpath.services.polling import PollingThread


async def test_event_loop_runs_while_a_polling_thread_closes():
    event, outcomes = threading.Event(), []
    thread = PollingThread(
        "test", "poll", lambda: 60, error_delay_s=1, finalize=lambda: outcomes.append(event.wait(TIMEOUT_S))
    )
    thread.start()
    asyncio.get_running_loop().call_soon(event.set)
    await thread.close()
    assert outcomes == [True]
