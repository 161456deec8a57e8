import asyncio
import re
import sqlite3
from collections import defaultdict
from contextlib import closing

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from tests.support.rows import Rows
from towpath.storage.database import PLACEHOLDER, Query, load_queries
from towpath.storage.sqlite import driver as sqlite

QUERIES = {name: text for name, text in load_queries("sqlite").items() if text}
SMALL_TABLES = {
    "towpath_processes",
    "towpath_pins",
    "towpath_requirement_sets",
    "towpath_forwarded_calls",
    "towpath_leases",
    "towpath_current_definitions",
    "towpath_receivers",
    "towpath_receiver_suspensions",
    "towpath_remote_task_types",
    "towpath_thread_slots",
}
FULL_SCANS_BY_DESIGN = {
    "list_restricted_task_types",
    "get_earliest_timer",
    "list_definitions",
    "count_instances_by_state",
    "detect_unindexed_jobs",
    "list_unindexed_jobs",
    "list_incident_groups",
    "count_events",
    "resend_events",
}
SCANS_WITH_LIMIT = {"get_any_message_name", "get_pending_message_summary", "list_oldest_pending_messages"}
INFREQUENT_SCANS = {
    "list_jobs_of_lease",
    "list_old_command_triggers",
    "list_instance_events",
    "list_live_tree_starts",
    "delete_orphaned_signals",
    "delete_messages_accepted",
    "delete_start_keys_of_definitions",
}
"""Lease takeovers, pruning, erasure and simulation cleanup are too infrequent to justify an index on the hot path."""


async def create_database(path):
    async with tp.App(path):
        return Rows(f"sqlite:///{path}")


async def test_newer_schema_version_is_rejected(tmp_path):
    rows = await create_database(tmp_path / "a.db")
    rows("UPDATE tp.schema SET version = 999")
    with pytest.raises(tp.StoreError, match=r"version 999.*upgrade"):
        await create_database(tmp_path / "a.db")


async def test_non_database_file_is_reported_and_not_modified(tmp_path):
    (path := tmp_path / "notes.txt").write_text("my notes\n" * 100)
    with pytest.raises(tp.StoreError, match=r"notes\.txt.*not a database"):
        await create_database(path)
    assert path.read_text() == "my notes\n" * 100


async def test_missing_directory_is_reported(tmp_path):
    with pytest.raises(tp.StoreError, match=r"directory .*absent.* does not exist"):
        await create_database(tmp_path / "absent" / "a.db")


async def test_job_result_is_committed_after_the_database_is_unlocked(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sqlite, "_BUSY_TIMEOUT_S", 0.02)
    app, release = tp.App(tmp_path / "a.db"), asyncio.Event()

    @app.task
    async def work(job):
        await release.wait()
        return job.attempt

    async with app:
        run = await deploy_and_start(app, build_sequence(a=build_task(result="a"), b=build_task(result="b")))
        with closing(sqlite3.connect(tmp_path / "a.db")) as lock_holder:
            lock_holder.execute("BEGIN IMMEDIATE")
            release.set()
            await wait_until(lambda: "locked" in caplog.text)
            with pytest.raises(tp.StoreError, match="locked"):
                await run.cancel()
        assert await wait_for_context(run) == {"a": 1, "b": 1}


@pytest.mark.parametrize("count", [1, 512])
async def test_no_query_scans_a_table_that_can_be_large(tmp_path, count):
    await create_database(tmp_path / "a.db")
    scans = {}
    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        for name in QUERIES.keys() - FULL_SCANS_BY_DESIGN - SCANS_WITH_LIMIT - INFREQUENT_SCANS:
            text = QUERIES[name]
            columns = next((m["columns"] for m in PLACEHOLDER.finditer(text) if m["columns"]), None)
            rows = columns and [[b"x"] * len(columns.split(","))] * count
            plan = sqlite.Statement(text).run(
                lambda sql, values: db.execute(f"EXPLAIN QUERY PLAN {sql}", values),
                Query(name, rows, defaultdict(int, unused=0)),
            )
            tables = {alias: f"towpath_{table}" for table, alias in re.findall(r"tp\.(\w+)(?: AS)? ([a-z])\b", text)}
            for *_, step in plan:
                verb, target, *_ = *step.split(), ""
                table = tables.get(target, target)
                if table.startswith("towpath_") and table not in SMALL_TABLES:
                    # A lookup by instance_id alone would make the cost of a step grow with the number of branches.
                    uses_key_prefix = "ticket" in (columns or "") and "instance_id=?)" in step
                    if (
                        verb == "SCAN"
                        or "AUTOMATIC" in step
                        or uses_key_prefix
                        or ("(" not in step and "INDEX" not in step)
                    ):
                        scans[name] = step
    assert scans == {}
