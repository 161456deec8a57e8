import asyncio
import os

import pytest

import towpath as tp
from tests.support.flows import wait_until
from tests.support.postgres import run_pgbouncer
from tests.support.programs import require_program
from towpath.ports.adapters.distributed_locks import PostgresLockAdapter
from towpath.testing import InstanceLockContract


@pytest.fixture
def name():
    return "lock_" + os.urandom(4).hex()


@pytest.fixture
async def create_adapter(postgres, name):
    adapters = []

    def create(url=postgres.url, **options):
        adapters.append(PostgresLockAdapter(f"{url}?application_name={name}", prefix=name, **options))
        return adapters[-1]

    yield create
    for created in adapters:
        await created.close()


class TestPostgresLock(InstanceLockContract):
    @pytest.fixture(autouse=True)
    def server(self, postgres):
        self.adapter = PostgresLockAdapter(postgres.url)

    def create(self):
        return tp.DistributedInstanceLock(self.adapter)

    async def close(self, lock):
        await self.adapter.close()


async def test_renewal_holds_the_lock_beyond_lease_ms(create_adapter):
    async def work():
        with pytest.raises(tp.StoreError, match="'i' was still locked"):
            await create_adapter(acquire_timeout_ms=1300).acquire("i")

    await tp.DistributedInstanceLock(create_adapter(lease_ms=1000)).with_lock("i", work)
    await create_adapter().acquire("i")


async def test_idle_holder_loses_its_lock_and_renewal_fails(create_adapter):
    idle_adapter = create_adapter(lease_ms=200)
    lease = await idle_adapter.acquire("i")
    await create_adapter().acquire("i")
    with pytest.raises(tp.StoreError):
        await lease.renew()
    await idle_adapter.acquire("j")


async def test_locks_share_one_connection_and_cancelled_callers_leak_none(create_adapter, postgres, name):
    locks = create_adapter()
    leases = await asyncio.gather(*(locks.acquire(str(n)) for n in range(200)))
    lock_count_query = "SELECT count(*), count(DISTINCT pid) FROM pg_locks JOIN pg_stat_activity USING (pid)"
    lock_count_query += f" WHERE locktype = 'advisory' AND application_name = '{name}'"
    assert postgres.execute(lock_count_query) == [(200, 1)]
    await asyncio.gather(*(lease.release() for lease in leases))
    caller = asyncio.create_task(locks.acquire("i"))
    await asyncio.sleep(0)
    caller.cancel()
    await (await locks.acquire("i")).release()
    await wait_until(lambda: postgres.execute(lock_count_query) == [(0, 0)])


async def test_connection_pooler_is_rejected(create_adapter, postgres):
    with run_pgbouncer(require_program("pgbouncer"), postgres) as url, pytest.raises(tp.StoreError, match="direct"):
        await create_adapter(url).acquire("i")


@pytest.mark.parametrize(("url", "lease_ms"), [("shop.db", 1000), ("postgresql://127.0.0.1/shop", float("nan"))])
def test_invalid_options_are_rejected(url, lease_ms):
    with pytest.raises(tp.InvalidValue):
        PostgresLockAdapter(url, lease_ms=lease_ms)
