import asyncio

import psycopg
import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context, wait_until
from tests.support.releases import create_initial_schema, create_postgres_database
from tests.support.rows import Rows


@pytest.mark.parametrize("is_upgrade", [False, True], ids=["new", "from-0.1.0"])
async def test_every_table_has_a_replica_identity_and_works_under_a_publication(postgres, is_upgrade):
    rows = Rows(url := create_postgres_database(postgres))
    if is_upgrade:
        create_initial_schema(url)
    rows("CREATE PUBLICATION everything FOR ALL TABLES")
    app = tp.App(url)
    app.task("work")(lambda n: n + 1)
    async with app:
        assert await wait_for_context(
            await deploy_and_start(app, build_sequence(a=build_task(result="n")), {"n": 1})
        ) == {"n": 2}
        assert (await app.prune(0)).trees == 1
    tables = rows(
        "SELECT relname::text, relreplident = 'f' OR pg_get_replica_identity_index(oid) IS NOT NULL FROM pg_class"
        " WHERE relnamespace = 'towpath'::regnamespace AND relkind = 'r'"
    )
    assert ("schema", True) in tables
    assert [name for name, has_identity in tables if not has_identity] == []


async def test_concurrent_upgrades_do_not_deadlock_on_the_schema_table(postgres):
    url = create_postgres_database(postgres)
    rows, apps = Rows(url), [tp.App(url) for _ in range(2)]
    create_initial_schema(url)
    with psycopg.connect(url) as connection:
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('towpath migrations'), hashtext('towpath'))")
        opening = asyncio.gather(*(app.open(work=False) for app in apps))
        await wait_until(
            lambda: rows("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted") == [(2,)]
        )
    await opening
    for app in apps:
        assert await wait_for_context(await deploy_and_start(app, build_sequence(), {"n": 1})) == {"n": 1}
        await app.close()
