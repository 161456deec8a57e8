import asyncio
from collections import Counter
from itertools import accumulate

import towpath as tp
from tests.support.flows import (
    build_parallel,
    build_sequence,
    build_task,
    deploy_and_start,
    wait_for_context,
    wait_until,
)
from tests.support.processes import read_records
from tests.support.shared_database_programs import run_limited_worker
from towpath.services.jobs.admission import Admission
from towpath.services.jobs.handlers import Task
from towpath.storage.jobs import QueueStatus

SINGLE_TASK = build_sequence(a=build_task())


def create_blocking_worker(url, name, started, finish_event):
    app = tp.App(url)

    @app.task
    async def work():
        started[name] += 1
        await finish_event.wait()

    return app


async def wait_for_peer(app, rows):
    await wait_until(lambda: rows.count("leases") == 2)
    await app.session().scheduler.poll_once()


async def test_busy_worker_leaves_new_jobs_to_an_idle_one(db_url, rows):
    started, finish_event = Counter(), asyncio.Event()
    async with (
        create_blocking_worker(db_url, "busy", started, finish_event) as busy,
        create_blocking_worker(db_url, "idle", started, finish_event),
    ):
        await wait_for_peer(busy, rows)
        await busy.deploy(build_parallel(**{f"t{n}": build_task() for n in range(40)}))
        # Either worker can claim the unleased jobs, so a slow peer can miss one iteration.
        runs = []
        while not started["idle"] and len(runs) < 5:
            runs.append(await busy.start("flow"))
            await wait_until(lambda: started.total() == 40 * len(runs))
        finish_event.set()
        await asyncio.gather(*map(wait_for_context, runs))
    assert started["idle"] > 0 and started["busy"] > 0


async def test_jobs_left_for_a_dead_peer_are_claimed(db_url, rows):
    started, finish_event = Counter(), asyncio.Event()
    async with create_blocking_worker(db_url, "alive", started, finish_event) as app:
        rows("INSERT INTO tp.leases VALUES ('dead', ?, ?)", 2**62, b'["work"]')
        await wait_for_peer(app, rows)
        run = await deploy_and_start(app, build_parallel(**{f"t{n}": build_task() for n in range(6)}))
        await wait_until(lambda: started.total() == 6)
        finish_event.set()
        await wait_for_context(run)


async def test_first_worker_to_poll_does_not_take_a_whole_burst(db_url, rows):
    started, finish_event = Counter(), asyncio.Event()
    one, two = (create_blocking_worker(db_url, name, started, finish_event) for name in "12")
    async with one, two, tp.App(db_url, work=False) as client:
        await wait_for_peer(one, rows)
        await wait_for_peer(two, rows)
        run = await deploy_and_start(client, build_parallel(**{f"t{n}": build_task() for n in range(60)}))
        await wait_until(lambda: started.total() == 60)
        finish_event.set()
        await wait_for_context(run)
    assert set(started) == {"1", "2"}


def test_claim_size_is_limited_only_by_peers_with_the_same_handler():
    def get_claim_size(peers, busy):
        admission = Admission({"work": Task("work", lambda: None, tp.Retry(), None)}, 100, 1000)
        admission.is_accepting = True
        admission.free_slot_count -= busy
        admission.update_queue_status([QueueStatus("work", 1, None)], Counter(peers))
        return admission.get_claim_request().max_count

    assert [get_claim_size([], 0), get_claim_size(["other"], 0)] == [100, 100]
    assert [get_claim_size(["work"], busy) for busy in (0, 16, 90)] == [2, 16, 10]


async def test_task_limit_holds_across_processes(db_url, rows, processes, tmp_path):
    log = tmp_path / "jobs"
    async with tp.App(db_url, work=False) as client:
        for name in "abc":
            processes.start(run_limited_worker, db_url, log, name, 3)
        await wait_until(lambda: rows.count("leases") == 3)
        await client.deploy(SINGLE_TASK)
        runs = await asyncio.gather(*(client.start("flow") for _ in range(40)))
        await wait_until(lambda: len(read_records(log)) >= 3)
        log.with_suffix(".go").touch()
        await asyncio.gather(*map(wait_for_context, runs))
    running = list(accumulate(1 if line[0] == "+" else -1 for line in read_records(log)))
    assert (max(running), len(running)) == (3, 80)


async def test_type_at_its_limit_blocks_no_other_type(app):
    finish_event, started = asyncio.Event(), []

    @app.task(concurrency=1)
    async def limited(job):
        started.append(job.instance_id)
        await finish_event.wait()

    app.task("work")(lambda: None)
    async with app:
        runs = [await deploy_and_start(app, build_sequence("limited", a=build_task("limited"))) for _ in range(3)]
        await wait_until(lambda: started)
        await wait_for_context(await deploy_and_start(app, SINGLE_TASK))
        assert len(started) == 1
        finish_event.set()
        await asyncio.gather(*map(wait_for_context, runs))
