import asyncio
import os
import random
import signal
from collections import Counter

import pytest

import towpath as tp
from tests.support import worker_program as program
from tests.support.flows import (
    build_sequence,
    build_task,
    deploy_and_start,
    list_history_entries,
    wait_for_context,
    wait_until,
)
from tests.support.processes import read_records


async def test_fifty_kills_lose_no_start_and_apply_no_result_twice(db_url, rows, processes, tmp_path):
    acknowledged, answered, times = tmp_path / "acknowledged", tmp_path / "answered", random.Random(7)
    async with tp.App(db_url, work=False) as app:
        for definition in [program.CHILD, *(workload.definition for workload in program.WORKLOADS)]:
            await app.deploy(definition)

    def prepare(batch):
        return processes.start(program.work_under_load, db_url, acknowledged, answered, tmp_path / f"turn{batch}")

    interrupted, successor = 0, prepare(0)
    for batch in range(50):
        # Progress is measured in starts instead of time, so that it does not depend on the machine's speed.
        goal = len(read_records(acknowledged)) + times.randint(1, 12)
        (tmp_path / f"turn{batch}").touch()
        worker, successor = successor, prepare(batch + 1)
        await wait_until(lambda goal=goal: len(read_records(acknowledged)) >= goal)
        await asyncio.sleep(times.uniform(0, 0.02))
        worker.kill()
        assert await processes.wait_for_exit_code(worker) == -signal.SIGKILL
        interrupted += rows.count("jobs", "lease IS NOT NULL") > 0
        # A job that lost two leases is quarantined and runs alone, so the kills would hit an idle worker.
        rows("UPDATE tp.jobs SET lost = 0 WHERE lost > 0")
    successor.kill()
    assert interrupted > 25

    workloads = {workload.definition["id"]: workload for workload in program.WORKLOADS}
    async with program.create_app(db_url) as app, asyncio.TaskGroup() as group:
        outside = group.create_task(program.send_external_triggers(app, answered))
        await wait_until(lambda: have_all_ended(app, rows))
        outside.cancel()
        stored = [(item.definition_id, item.id) for item in (await app.instances(limit=10_000)).items]
        assert {tuple(line.split()) for line in read_records(acknowledged)} <= set(stored)
        await asyncio.gather(*(check_results(app.run(id), workloads[kind]) for kind, id in stored if kind != "child"))
    kinds = Counter(kind for kind, _ in stored)
    assert kinds["child"] == 3 * kinds["family"] > 0
    # A lost call would have been repeated and accepted a second time.
    assert set(Counter(read_records(answered)).values()) == {1}
    assert rows.count_remaining_work() == {}
    assert rows.count("messages") == 0


async def have_all_ended(app, rows):
    assert (await app.instances(with_incidents=True)).items == []
    return not (await app.instances(state="WAITING", limit=1)).items and not rows.count("commands")


async def check_results(run, workload):
    assert await wait_for_context(run) == workload.expected | {"key": run.id}
    completed = Counter(entry.node_id for entry in await list_history_entries(run, "NODE_COMPLETED"))
    assert {completed[node] for node in workload.completed_once} == {1}


async def test_handler_that_kills_its_process_becomes_an_incident_and_other_jobs_finish(db_url, processes, tmp_path):
    async with tp.App(db_url, work=False) as app:
        runs = [
            await deploy_and_start(app, build_sequence(a=build_task(), b=build_task()), {"fatal": n == 3})
            for n in range(8)
        ]
        codes = []
        while 0 not in codes and len(codes) < 10:
            worker = processes.start(program.work_with_fatal_handler, db_url, tmp_path / "calls")
            codes.append(await processes.wait_for_exit_code(worker))
        assert codes == [-signal.SIGKILL] * 4 + [0]
        assert len(read_records(tmp_path / "calls")) == 4
        with pytest.raises(tp.RunBlocked, match="LEASE_LOST"):
            await wait_for_context(runs.pop(3))
        assert [await wait_for_context(run) for run in runs] == [{"fatal": False}] * 7


async def test_worker_stopped_past_its_lease_cannot_complete_the_job(db_url, rows, processes):
    app, taken_over, release = tp.App(db_url), asyncio.Event(), asyncio.Event()

    @app.task
    async def work(job):
        taken_over.set()
        await release.wait()
        return f"fresh, attempt {job.attempt}"

    async with tp.App(db_url, work=False) as client:
        run = await deploy_and_start(client, build_sequence(a=build_task(result="by")))
        frozen = processes.start(program.work_and_freeze, db_url)
        await wait_until(lambda: rows.count("jobs", "lease IS NOT NULL"))
        async with app:
            await wait_until(taken_over.is_set)
            assert [(job.lost_leases, job.failures) for job in await run.jobs()] == [(1, 0)]
            # Repeated, because a slow process may not have stopped itself yet.
            await wait_until(lambda: frozen.exitcode is not None or os.kill(frozen.pid, signal.SIGCONT))
            assert frozen.exitcode == 0
            assert [entry.detail["result"] for entry in await list_history_entries(run, "LATE_RESULT")] == ["stale"]
            release.set()
            assert await wait_for_context(run) == {"by": "fresh, attempt 1"}


async def test_processes_that_open_a_new_database_concurrently_create_each_instance_once(
    db_url, rows, processes, tmp_path
):
    created = tmp_path / "created"
    starters = [
        processes.start(program.start_instances_with_fixed_ids, db_url, build_sequence(a=build_task()), 20, created)
        for _ in range(5)
    ]
    assert [await processes.wait_for_exit_code(starter) for starter in starters] == [0] * 5
    assert sorted(map(int, read_records(created))) == list(range(20))
    assert (rows.count("instances"), rows.count("jobs"), rows.count("definitions")) == (20, 20, 1)
