"""`instancesN` times a page of `app.instances` for each filter, alone and with each label, and reports the slowest.

The console benchmark's instances are multiplied with SQL. Each filter then has a value that matches nearly all of them,
one that matches only the oldest 50, and one that matches the oldest tenth.
"""

import asyncio
import statistics
import time
from typing import Any

import towpath as tp
from bench.drivers import databases
from bench.drivers.console import SEED_COUNT, duplicate_rows, start_seeds
from bench.drivers.protocol import Load, Result, check, serve
from tests.support.rows import Rows

_RARE_COUNT = 50
_PAGE_SIZE = 100


def _select_by_age(rare: str, old: str, common: str, boundaries_ms: tuple[int, int], column: str = "created_ms") -> str:
    rare_ms, old_ms = boundaries_ms
    return f"CASE WHEN {column} < {rare_ms} THEN '{rare}' WHEN {column} < {old_ms} THEN '{old}' ELSE '{common}' END"


def _add_distributions(rows: Rows, size: int) -> list[dict[str, Any]]:
    """Return the filters to measure."""
    [(rare_ms,)], [(old_ms,)], [(newest_ms,)] = (
        rows("SELECT created_ms FROM tp.instances ORDER BY created_ms LIMIT 1 OFFSET ?", offset)
        for offset in (_RARE_COUNT, size // 10, size - 1)
    )
    values = "rare", "old", "common"
    by_age = _select_by_age(*values, (rare_ms, old_ms))
    rows(f"INSERT INTO tp.requesters SELECT id, {by_age}, created_ms FROM tp.instances")
    rows(f"UPDATE tp.instances SET definition_version = {by_age} WHERE created_ms < {old_ms}")
    rows(f"UPDATE tp.instances SET state = 'FAILED' WHERE state = 'SUCCEEDED' AND created_ms < {rare_ms}")
    # The oldest tenth ended last.
    late_ms = newest_ms + 10_000
    rows(
        f"UPDATE tp.instances SET ended_ms = {late_ms + old_ms} - created_ms "
        f"WHERE ended_ms > 0 AND created_ms < {old_ms}"
    )
    rows(f"INSERT INTO tp.labels SELECT id, 'age', {by_age}, created_ms, ended_ms FROM tp.instances")
    rows("INSERT INTO tp.labels SELECT id, 'tenant', 'all', created_ms, ended_ms FROM tp.instances")
    rows(f"UPDATE tp.jobs SET node_id = {by_age.replace('created_ms', 'born_ms')} WHERE born_ms < {old_ms}")
    rows("DELETE FROM tp.tallies WHERE node_id = ''")
    rows(
        "INSERT INTO tp.tallies SELECT definition_id, definition_version, state, '', 0, count(*) FROM tp.instances "
        "GROUP BY definition_id, definition_version, state"
    )
    if rows.is_postgres:
        rows("VACUUM ANALYZE")
    [(oldest_id,)] = rows("SELECT max(id) FROM tp.instances WHERE id < 'seed'")
    [(version,)] = rows("SELECT definition_version FROM tp.instances WHERE id = 'seed0'")
    values_by_filter: dict[str, list[Any]] = {
        "state": ["WAITING", "SUCCEEDED", "FAILED"],
        "definition_id": ["done", "absent"],
        "definition_version": ["rare", "old", version],
        "with_incidents": [False, True],
        "requester": [*values],
        "node_id": ["rare", "old", "a"],
        "id_prefix": [oldest_id[:7], oldest_id[: 9 - len(str(size // SEED_COUNT // 10))], "1"],
        "created_after": [rare_ms, newest_ms - 5000],
        "created_before": [rare_ms, old_ms, newest_ms],
        "ended_after": [late_ms + old_ms - rare_ms, late_ms, rare_ms],
        "ended_before": [old_ms + 5000, late_ms],
    }
    labels = [{}, {"tenant": "all"}, *({"age": value} for value in values)]
    pairs = [
        {name: value, "labels": label} for name, each in values_by_filter.items() for value in each for label in labels
    ]
    return pairs + [{"labels": {"tenant": "all", "age": value}} for value in values]


async def measure_pages(url: str, filters: list[dict[str, Any]], rounds: int) -> dict[str, float]:
    """Return the median milliseconds for each filter."""
    async with tp.App(url, work=False) as app:

        async def measure_ms(arguments: dict[str, Any]) -> float:
            started_s = time.perf_counter()
            await app.instances(**arguments, limit=_PAGE_SIZE)
            return (time.perf_counter() - started_s) * 1000

        medians_ms = {}
        for arguments in filters:
            medians_ms[str(arguments)] = statistics.median([await measure_ms(arguments) for _ in range(rounds + 2)])
        check("rare label", len((await app.instances(labels={"age": "rare"}, requester="rare")).items), _RARE_COUNT)
    return medians_ms


def run(load: Load) -> Result:
    size = load.shape[1]
    with databases.create_postgres_database() if load.store == "postgres" else databases.create_sqlite_file() as url:
        asyncio.run(start_seeds(url))
        duplicate_rows(Rows(url), size // SEED_COUNT)
        medians_ms = asyncio.run(measure_pages(url, _add_distributions(Rows(url), size), load.rounds))
    slowest = max(medians_ms, key=medians_ms.__getitem__)
    return Result(medians_ms[slowest], slowest)


if __name__ == "__main__":
    serve("Towpath", run)
