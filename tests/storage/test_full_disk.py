"""A child process lowers its own file size limit, so that the kernel really rejects its writes."""

import pytest

from tests.support.full_disk import assert_instances_complete, create_app, fill_disk
from tests.support.processes import read_records
from tests.support.rows import Rows


@pytest.mark.parametrize("scenario", ["space freed", "killed while full"])
async def test_full_disk_loses_no_acknowledged_start(scenario, sqlite_url, processes, tmp_path):
    log_path, rows = tmp_path / "log", Rows(sqlite_url)
    child = processes.start(fill_disk, sqlite_url, log_path, scenario == "space freed")
    assert await processes.wait_for_exit_code(child) == (0 if scenario == "space freed" else -9)

    *acknowledged, error, error_log_count = read_records(log_path)
    assert len(acknowledged) > 3
    assert "towpath.db" in error
    assert "the disk or a quota may be full" in error
    assert 1 <= int(error_log_count) <= len(acknowledged), "each job must log the error once, not at every retry"
    if scenario == "killed while full":
        assert rows.count("instances", "state = 'WAITING'") == len(acknowledged)
        async with create_app(sqlite_url) as app:
            await assert_instances_complete(app, acknowledged)
    assert sorted(rows("SELECT id, state FROM tp.instances")) == sorted((id, "SUCCEEDED") for id in acknowledged)
    assert rows.count_remaining_work() == {}
    assert rows("PRAGMA integrity_check") == [("ok",)]
