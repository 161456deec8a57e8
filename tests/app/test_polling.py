import asyncio

from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from towpath.services.polling import PollingTask, ServiceGroup


async def test_app_can_be_opened_and_closed_in_different_tasks(app):
    app.task("work")(lambda: 1)
    await asyncio.create_task(app.open(work=True))
    assert await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task(result="r")))) == {"r": 1}
    await asyncio.gather(app.close(), app.close())
    assert [task.get_name() for task in asyncio.all_tasks() if task.get_name().startswith("towpath-")] == []


async def test_failing_service_is_logged_and_polled_again_without_cancelling_its_caller(caplog):
    group, poll_times = ServiceGroup(), []

    async def poll():
        poll_times.append(asyncio.get_running_loop().time())
        if len(poll_times) == 1:
            raise ValueError
        return 3600

    service = PollingTask("service", "poll the fixture", poll, error_delay_s=0.01)
    group.start(service)
    await wait_until(lambda: len(poll_times) == 2)
    service.schedule_poll()
    await wait_until(lambda: len(poll_times) == 3)
    await group.close()
    assert caplog.text.count("cannot poll the fixture, will retry") == 1
    assert (service.task.cancelled(), asyncio.current_task().cancelling()) == (True, 0)
