import asyncio
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from redis.asyncio import Redis

import towpath as tp
from tests.support.flows import wait_until
from tests.support.programs import require_program
from towpath.testing import InstanceLockContract


@pytest.fixture(scope="module")
def redis_url():
    program = require_program("redis-server")
    with TemporaryDirectory() as directory:  # pytest's tmp_path can be too long for a socket path.
        socket = Path(directory, "redis.sock")
        command = [program, "--port", "0", "--unixsocket", socket, "--save", ""]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as server:
            try:
                asyncio.run(wait_until(socket.exists))
                yield f"unix://{socket}"
            finally:
                server.kill()


@pytest.fixture
async def client(redis_url):
    async with Redis.from_url(redis_url) as client:
        await client.flushall()
        yield client


class TestRedisLock(InstanceLockContract):
    @pytest.fixture(autouse=True)
    def server(self, redis_url):
        self.url = redis_url

    def create(self):
        self.client = Redis.from_url(self.url)
        return tp.DistributedInstanceLock(tp.RedisLockAdapter(self.client))

    async def close(self, lock):
        await self.client.aclose()


async def test_renewal_holds_the_lock_beyond_lease_ms(client):
    async def work():
        with pytest.raises(tp.StoreError, match="'i' was still locked"):
            await tp.RedisLockAdapter(client, acquire_timeout_ms=1300).acquire("i")

    await tp.DistributedInstanceLock(tp.RedisLockAdapter(client, lease_ms=1000)).with_lock("i", work)
    assert await client.keys() == []


async def test_lease_of_a_dead_holder_expires(client):
    await tp.RedisLockAdapter(client, lease_ms=50).acquire("i")
    await tp.RedisLockAdapter(client).acquire("i")
    assert await client.pttl("towpath:lock:i") > 50


async def test_lost_lease_raises_and_the_new_holder_keeps_the_lock(client, caplog):
    async def work():
        await client.set("towpath:lock:i", "other")
        await wait_until(lambda: "could not be renewed" in caplog.text)

    with pytest.raises(tp.LockRenewalError):
        await tp.DistributedInstanceLock(tp.RedisLockAdapter(client, lease_ms=60)).with_lock("i", work)
    assert await client.get("towpath:lock:i") == b"other"
