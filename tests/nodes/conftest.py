import pytest

from tests.support.builder_driver import BuilderDriver, SortedJsonStorage, list_stored_instances
from towpath.core.triggers import MessageReceived
from towpath.testing import Simulation


class SendingDriver(BuilderDriver):
    async def send(self, name, key, payload, id):
        """On the ports engine, the application routes each message itself."""
        instance, token = next(
            (instance, token)
            for instance in await list_stored_instances(self.harness.storage)
            for token in instance.waiting
            if (token.wait.name, token.wait.key) == (name, key)
        )
        await self.trigger(instance.id, MessageReceived(token.ticket, payload))


@pytest.fixture(params=["app", "restarts", "builder"])
async def sim(request, tmp_path):
    options = {
        "app": dict,
        "restarts": lambda: {"db": tmp_path / "flows.db", "restart": True},
        "builder": lambda: {"driver": SendingDriver(fault_policy="INCIDENT", storage=SortedJsonStorage())},
    }[request.param]()
    async with Simulation(**options) as simulation:
        yield simulation
