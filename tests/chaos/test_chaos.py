import asyncio
import json

import pytest

from tests.chaos.checker import check_run
from tests.chaos.runner import ChaosOptions, ChaosRun
from tests.support.postgres import ScratchPostgres, find_binary_directory
from tests.support.programs import skip_or_fail

ORDER_COUNT = 200


@pytest.fixture(scope="module")
def chaos_run(tmp_path_factory):
    if not find_binary_directory():
        skip_or_fail("PostgreSQL is not installed")
    with ScratchPostgres(fsync="on") as server:
        chaos_run = ChaosRun(
            server,
            tmp_path_factory.mktemp("chaos"),
            1,
            ChaosOptions(ORDER_COUNT, duration_s=3, lease_s=1, max_fault_interval_s=0.7),
        )
        asyncio.run(chaos_run.run())
        yield chaos_run


def duplicate_step(rows, order, node):
    """Simulate a second commit of the step that completed `node`."""
    history = rows("SELECT version, entries FROM tp.history WHERE instance_id = ? AND aside = 0", order)
    [version] = [version for version, entries in history if [1, node] in (e[0:3:2] for e in json.loads(entries))]
    rows("UPDATE tp.instances SET version = version + 1 WHERE id = ?", order)
    rows(
        "INSERT INTO tp.history SELECT instance_id, ?, 0, at_ms, entries, data FROM tp.history"
        " WHERE instance_id = ? AND version = ? AND aside = 0",
        *(len(history) + 1, order, version),
    )


# One test, so that parallel test processes do not each start a chaos run.
def test_short_run_loses_no_data_and_checker_detects_injected_corruption(chaos_run):
    rows, report = chaos_run.rows, check_run(chaos_run.rows, chaos_run.client_logs)
    assert chaos_run.findings + report.findings == []
    assert report.checked["acknowledged start applied once"] == ORDER_COUNT
    assert report.checked["acknowledged pay applied once"] == ORDER_COUNT
    assert chaos_run.faults.keys() >= {
        "worker killed",
        "worker stopped past its lease",
        "connection cut",
        "reply to COMMIT lost",
        "backend terminated",
        "server stopped in immediate mode",
    }

    rows("DELETE FROM tp.instances WHERE id = 'order-1'")
    duplicate_step(rows, "order-2", "ship")
    duplicate_step(rows, "order-3", "pause")
    duplicate_step(rows, "order-4", "paid")
    rows("UPDATE tp.instances SET state = 'WAITING' WHERE id = 'order-5'")
    rows("DELETE FROM tp.history WHERE instance_id = 'order-6' AND version = 2")
    rows("INSERT INTO tp.timers VALUES ('order-7', 0, 0, 0)")
    assert set(check_run(rows, chaos_run.client_logs).findings) >= {
        "acknowledged start applied once: order-1: found 0, expected 1",
        "result applied once: order-2 at ship: found 2, expected 1",
        "timer applied once: order-3 at pause: found 2, expected 1",
        "acknowledged pay applied once: order-4: found 2, expected 1",
        "instance succeeded: order-5: found 'WAITING', expected 'SUCCEEDED'",
        "no leftover rows: work tables: found {'timers': 1, 'instance counter': -1}, expected {}",
    }
    assert any(f.startswith("history has each step: order-6:") for f in check_run(rows, chaos_run.client_logs).findings)
