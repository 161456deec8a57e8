"""A process exits after `shutdown_grace`, whatever its handlers, subscribers and notifiers do."""

import asyncio
import subprocess
import sys
import threading

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context

APP_SOURCE = """
import asyncio, os, time
from concurrent.futures import ThreadPoolExecutor
import towpath as tp

def report_start():
    os.write(1, b"started\\n")

async def suppress_cancellation():
    report_start()
    while True:
        try:
            await asyncio.sleep(600)
        except BaseException:
            pass

class Notifier(tp.LoggingEngineNotifier):
    async def on_instance_completed(self, payload):
        await suppress_cancellation()

app = tp.App("test.db", shutdown_grace=0.1, notifiers=[Notifier()])
app.task("suppress")(suppress_cancellation)

@app.task
async def to_thread():
    report_start()
    await asyncio.to_thread(time.sleep, 600)

@app.task
async def child_task():
    await asyncio.create_task(suppress_cancellation())

@app.task
async def own_executor():
    future = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(), time.sleep, 600)
    report_start()
    await future

@app.task
async def block_loop():
    report_start()
    time.sleep(600)

@app.on("instance.completed")
async def subscriber(event):
    await suppress_cancellation()

async def work_until_input():
    async with app:
        await app.start("empty")
        await asyncio.to_thread(input)
"""
TASK_TYPES = ["suppress", "to_thread", "child_task"]
SYNC_PROGRAM = "from handlers import *; app.sync.work(); app.sync.start('empty'); input()"


def run_until_exit(directory, arguments, task_types, start_count):
    """Request the shutdown once `start_count` callbacks run. Returns the exit status and the jobs that remain."""
    (directory / "handlers.py").write_text(APP_SOURCE)
    app = tp.App(directory / "test.db", work=False)
    with app.sync:
        app.sync.deploy(build_sequence("empty"))
        runs = [app.sync.start(app.sync.deploy(build_sequence(name, a=build_task(name))).id) for name in task_types]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], cwd=directory, text=True, **pipes) as process:
        try:
            while start_count:
                line = process.stdout.readline()
                assert line
                start_count -= line == "started\n"
            if arguments[0] == "-m":
                process.terminate()
            process.communicate("\n", timeout=20)
        finally:
            process.kill()
    with app.sync:
        return process.returncode, [(job.claimed, job.failures) for run in runs for job in run.jobs()]


@pytest.mark.parametrize(
    ("arguments", "task_types", "start_count"),
    [
        (["-c", "from handlers import *; asyncio.run(work_until_input())"], TASK_TYPES, 5),
        (["-c", SYNC_PROGRAM], TASK_TYPES, 5),
        (["-m", "towpath", "serve", "handlers:app", "--port", "0"], TASK_TYPES, 3),
        (["-m", "towpath", "worker", "handlers:app"], [*TASK_TYPES, "own_executor"], 4),
    ],
    ids=["async with", "sync", "serve", "worker"],
)
def test_process_exits_and_releases_its_jobs(tmp_path, arguments, task_types, start_count):
    assert run_until_exit(tmp_path, arguments, task_types, start_count) == (0, [(False, 0)] * len(task_types))


def test_worker_exits_while_a_handler_blocks_the_event_loop(tmp_path):
    assert run_until_exit(tmp_path, ["-m", "towpath", "worker", "handlers:app"], ["block_loop"], 1) == (1, [(True, 0)])


async def test_loop_hooks_keep_the_interface_of_asyncio_and_are_removed(app):
    loop = asyncio.get_running_loop()
    task_factory = loop.get_task_factory()

    @app.task(retry=tp.Retry(attempts=1))
    async def work():
        with pytest.raises(TypeError, match="a coroutine was expected"):
            loop.create_task(loop.create_future()).cancel()
        return await loop.run_in_executor(executor=None, func=lambda: 7)

    async with app:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task(result="result")))) == {
            "result": 7
        }
    assert loop.get_task_factory() is task_factory
    assert "run_in_executor" not in vars(loop)


async def test_every_concurrent_job_can_have_an_executor_thread(sqlite_url):
    app, barrier = tp.App(sqlite_url, concurrency=40), threading.Barrier(40, timeout=10)

    @app.task(retry=tp.Retry(attempts=1))
    async def work():
        return await asyncio.to_thread(barrier.wait)

    async with app:
        await app.deploy(build_sequence(a=build_task(result="index")))
        runs = await asyncio.gather(*(app.start("flow") for _ in range(40)))
        assert sorted([(await wait_for_context(run))["index"] for run in runs]) == list(range(40))
