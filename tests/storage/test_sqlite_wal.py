"""The workarounds for SQLite's WAL-reset bug, which these tests enable on any installed version."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

import towpath as tp
from tests.support.flows import build_sequence, deploy_and_start, wait_for_context
from tests.support.rows import Rows
from towpath.storage.sqlite import wal as sqlite_wal
from towpath.storage.sqlite.wal import WriteAheadLog, has_wal_reset_bug


@pytest.fixture(autouse=True)
def affected_version(monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))


def test_affected_versions():
    affected = [(3, 35, 0), (3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 50, 6), (3, 51, 0), (3, 51, 2)]
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0), (4, 0, 0)]
    assert [version for version in affected + fixed if has_wal_reset_bug(version)] == affected


async def test_checkpoints_hold_the_write_lock_and_bound_the_wal(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_wal, "CHECKPOINT_PAGE_COUNT", 100)
    run_checkpoint, lock_errors = WriteAheadLog.run_checkpoint, []

    def probe_lock_and_checkpoint(wal):
        with closing(sqlite3.connect(tmp_path / "towpath.db", timeout=0)) as db:
            try:
                db.execute("BEGIN IMMEDIATE")
                lock_errors.append(None)
            except sqlite3.OperationalError as error:
                lock_errors.append(error.sqlite_errorname)
        return run_checkpoint(wal)

    monkeypatch.setattr(WriteAheadLog, "run_checkpoint", probe_lock_and_checkpoint)
    async with tp.App(sqlite_url, work=False) as first, tp.App(sqlite_url, work=False) as second:
        await first.deploy(build_sequence())
        for _ in range(50):
            await asyncio.gather(first.start("flow"), second.start("flow"))
        assert (tmp_path / "towpath.db-wal").stat().st_size < 200 * 4096
    assert set(lock_errors) == {"SQLITE_BUSY"}
    assert (Rows(sqlite_url).count("instances"), Rows(sqlite_url)("PRAGMA integrity_check")) == (100, [("ok",)])


async def test_no_foreign_checkpoint_copies_a_frame_while_a_reset_is_guarded(sqlite_url, monkeypatch):
    rows, checkpoints = Rows(sqlite_url), []
    wait_for_checkpoints = WriteAheadLog._wait_for_checkpoints

    def checkpoint_and_wait(wal):
        checkpoints.extend(rows("PRAGMA wal_checkpoint(PASSIVE)"))
        wait_for_checkpoints(wal)

    monkeypatch.setattr(WriteAheadLog, "_wait_for_checkpoints", checkpoint_and_wait)
    async with tp.App(sqlite_url, work=False) as app:
        await deploy_and_start(app, build_sequence())
        assert checkpoints == []
        rows("PRAGMA wal_checkpoint(PASSIVE)")  # Now the next commit resets the WAL.
        assert await wait_for_context(await app.start("flow", {"n": 1})) == {"n": 1}
        [(_, frame_count, copied_count)] = checkpoints
        assert frame_count > 0 and copied_count == 0
        [(_, frame_count, copied_count)] = rows("PRAGMA wal_checkpoint(PASSIVE)")
        assert copied_count == frame_count
