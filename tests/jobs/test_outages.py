import asyncio
import sqlite3
from contextlib import closing, suppress

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from tests.support.rows import Rows
from towpath._util.errors import StoreError
from towpath.services.cluster.presence import RENEWALS_PER_LEASE, OutageDetector


async def test_outage_longer_than_the_lease_restarts_no_job(sqlite_url):
    rows, calls, finish = Rows(sqlite_url), [], asyncio.Event()
    apps = [tp.App(sqlite_url, lease=1.5) for _ in range(2)]

    async def work(job):
        calls.append(job.instance_id)
        await finish.wait()

    for app in apps:
        app.task(work)

    def do_all_leases_match(comparison, ago_ms=0):
        then_ms = apps[0].session().database.now_ms() - ago_ms
        return rows.count("leases", f"expires_ms {comparison} {then_ms}") == 2

    async with apps[0], apps[1]:
        runs = [await deploy_and_start(app, build_sequence(a=build_task())) for app in apps]
        await wait_until(lambda: len(calls) == 2 and do_all_leases_match(">"))
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=30)) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            await wait_until(lambda: do_all_leases_match("<", ago_ms=200))
        await wait_until(lambda: do_all_leases_match(">"))
        lost = rows("SELECT lost FROM tp.jobs")
        finish.set()
        for run in runs:
            await wait_for_context(run)
    assert (len(calls), lost) == (2, [(0,), (0,)])


def test_process_whose_renewals_are_always_late_still_takes_over():
    detector, decisions = OutageDetector(lease_ms=-1), []
    for _ in range(RENEWALS_PER_LEASE + 2):
        detector.record_renewal()
        decisions.append(detector.should_take_over(True))
    assert decisions == [False] * (RENEWALS_PER_LEASE + 1) + [True]


async def test_job_reclaimed_during_its_old_attempt_is_released_after_a_failed_read(app, rows, monkeypatch):
    calls, finish = [], asyncio.Event()

    @app.task
    async def work():
        calls.append(None)
        if len(calls) == 1:
            with suppress(asyncio.CancelledError):
                await finish.wait()
            await finish.wait()

    async def fail_once(*_):
        monkeypatch.undo()
        raise StoreError("the server is unavailable")

    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task()))
        await wait_until(lambda: calls)
        instance_store = app.session().instance_store
        instance_store.cache.discard(run.id)
        monkeypatch.setattr(instance_store, "read", fail_once)
        rows("UPDATE tp.jobs SET lease = NULL, fence = fence + 1")
        try:
            await wait_until(lambda: len(calls) == 2)
        finally:
            finish.set()
        await wait_for_context(run)
