import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import towpath as tp
from tests.support.flows import TIMEOUT_S, build_sequence, build_task, deploy_and_start, wait_for_context

SINGLE_TASK_FLOW = build_sequence(a=build_task(result="r"))


def test_threads_share_one_bridge_that_runs_jobs_only_on_request(app):
    app.task("work")(lambda n: n * 2)

    def start(n):
        app.sync.deploy(SINGLE_TASK_FLOW)
        return app.sync.start("flow", {"n": n})

    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(start, range(16)))
    assert [jobs.count for jobs in app.sync.unclaimed_jobs()] == [16]
    with app.sync:
        assert [run.result(TIMEOUT_S).context["r"] for run in runs] == list(range(0, 32, 2))


def test_closing_ends_a_call_in_another_thread(app):
    app.sync.deploy(SINGLE_TASK_FLOW)
    run = app.sync.start("flow")
    outcomes = app.opened.result_waiters
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(run.result, TIMEOUT_S)
        while not outcomes._waiters:
            assert not waiting.done()
        app.sync.close()
        assert isinstance(waiting.exception(TIMEOUT_S), tp.TowpathError)


async def test_async_with_follows_sync_and_a_plain_handler_may_call_it(app):
    app.task("work")(lambda job: app.sync.run(job.instance_id).instance().state)
    app.sync.deploy(SINGLE_TASK_FLOW)
    id = app.sync.start("flow").id
    async with app:
        assert (
            await wait_for_context(app.run(id))
            == await wait_for_context(await deploy_and_start(app, SINGLE_TASK_FLOW))
            == {"r": "WAITING"}
        )
        with pytest.raises(tp.TowpathError, match="await the call"):
            app.sync.start("flow")


def test_bridge_survives_fork_and_drains_at_exit(db_url, rows):
    script = f"""
import os, sys, threading, time, warnings
import towpath as tp
warnings.simplefilter("ignore", DeprecationWarning)
app, began = tp.App({db_url!r}), threading.Event()
@app.task
def work():
    began.set()
    time.sleep(0.1)
app.sync.deploy({SINGLE_TASK_FLOW!r})
for n in range(2):
    if not os.fork():
        app.sync.start("flow", id=f"child-{{n}}")
        sys.exit()
assert os.wait()[1] == os.wait()[1] == 0
app.sync.start("flow", id="parent")
app.sync.work()
began.wait()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=TIMEOUT_S)
    assert (done.returncode, done.stderr) == (0, "")
    assert rows("SELECT state FROM tp.instances") == [("SUCCEEDED",)] * 3
    assert rows.count("leases") == 0
