import asyncio

import towpath as tp
from tests.support.flows import build_parallel, build_task, deploy_and_start, wait_until


async def test_only_a_task_type_that_no_worker_serves_is_logged_once(db_url, caplog):
    app, busy_app, release = tp.App(db_url, lease=0.1, work=False), tp.App(db_url, concurrency=1), asyncio.Event()

    @busy_app.task
    async def local():
        await release.wait()

    async with app, busy_app:
        assert await busy_app.jobs.lease("remote") == []
        await deploy_and_start(
            busy_app,
            build_parallel(
                a=build_task("local"), b=build_task("local"), c=build_task("remote"), d=build_task("misspelled")
            ),
        )
        await wait_until(lambda: "misspelled" in caplog.text)
        await asyncio.sleep(0.35)
        release.set()
        assert [message for message in caplog.messages if "no running worker" in message] == [
            "no running worker has a handler for task type 'misspelled', so its jobs cannot run (job_count=1)"
        ]
