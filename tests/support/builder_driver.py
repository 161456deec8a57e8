"""The builder's engine on in-memory ports that record each call, and a simulation `Driver` on it."""

import inspect
import json
from collections import defaultdict

import towpath as tp
from towpath.core.triggers import TimerFired


class Spy:
    """Records each call of a port, then runs `harness.on[method]`, then calls the real adapter, if there is one."""

    def __init__(self, harness, adapter=None):
        self._harness, self._adapter = harness, adapter

    def __getattr__(self, method):
        async def call(*args):
            self._harness.order.append(method)
            self._harness.calls[method].append(args[0] if len(args) == 1 else args)
            result = self._harness.on[method](*args) if method in self._harness.on else None
            if inspect.isawaitable(result):
                result = await result
            return await getattr(self._adapter, method)(*args) if self._adapter else result

        return call


class SortedJsonStorage(tp.InMemStateStorage):
    """Like a document store that does not preserve key order."""

    async def load(self, instance_id):
        instance = await super().load(instance_id)
        return instance and tp.WorkflowInstance.from_json(json.loads(json.dumps(instance.to_json(), sort_keys=True)))


def create_handler_registry(*custom_handlers):
    handlers = tp.InMemoryNodeHandlerRegistry(custom_handlers)
    tp.register_generic_handlers(handlers)
    tp.register_advanced_handlers(handlers)
    return handlers


async def list_stored_instances(storage):
    """Oldest first."""
    return [await storage.load(instance["id"]) for instance in storage.to_json()]


class EngineHarness:
    """Each option names a `with_...` method of the builder, and holds its argument."""

    def __init__(self, definition=None, storage=None, **options):
        self.order, self.calls, self.on = [], defaultdict(list), {}
        self.storage, self.log = storage or tp.InMemStateStorage(), tp.InMemActivityLogStorage()
        self.registry = tp.InMemWorkflowRegistry(node_types=options.get("node_handlers"))
        self.definition = definition and self.registry.add(definition)
        ports = {
            "state_storage": Spy(self, self.storage),
            "activity_log_storage": Spy(self, self.log),
            "definition_registry": self.registry,
            "condition_evaluator": tp.JsonLogicEvaluator(),
            "in_process_lock": tp.InProcessInstanceLock(),
            "save_retry_policy": tp.FixedDelayRetryPolicy(delay_ms=0),
        }
        ports |= dict.fromkeys(
            ["task_dispatcher", "engine_notifier", "error_handler", "event_node_lifecycle_hook"], Spy(self)
        )
        self.builder = tp.WorkflowEngineBuilder()
        for name, port in (ports | options).items():
            if port is not None:
                getattr(self.builder, f"with_{name}")(port)
        self.engine = self.builder.build()

    async def begin(self, context=None):
        self.id = await self.engine.start(self.definition.id, "start", context)
        return self

    async def instance(self):
        return await self.storage.load(self.id)

    async def get_trigger_target(self, node):
        """The instance id and ticket that a trigger takes."""
        return self.id, next(t.ticket for t in (await self.instance()).waiting if t.position_node_id == node)

    async def waiting(self):
        return [token.position_node_id for token in (await self.instance()).waiting]

    async def entries(self, *types):
        return [entry for entry in await self.log.list_for_instance(self.id) if entry.type in types]

    def reset_calls(self):
        self.order.clear()
        self.calls.clear()

    def raise_in(self, method, error):
        def fail(*_):
            raise error

        self.on[method] = fail
        return error

    def conflict_at_every_save(self):
        """Cause a version conflict in the first save of each step."""

        async def save_concurrently(instance):
            if len(self.calls["save"]) % 2:
                await self.storage.save(await self.storage.load(instance.id))

        self.on["save"] = save_concurrently


class BuilderDriver:
    def __init__(self, limits=None, own_handlers=(), **options):
        self.now_ms, self.limits = 0, limits or tp.Limits()
        self.harness = EngineHarness(
            clock=lambda: self.now_ms,
            limits=self.limits,
            node_handlers=create_handler_registry(*own_handlers),
            **options,
        )

    async def open(self):
        """In-memory ports need no opening, closing or restart."""

    close = end_step = open

    async def deploy(self, source):
        return self.harness.registry.add(source)

    async def start(self, definition_id, context, at, labels):
        return await self.harness.engine.start(definition_id, at, context, labels=labels)

    async def trigger(self, instance_id, trigger):
        await self.harness.engine.trigger(instance_id, trigger)

    async def run_until_idle(self):
        while timers := [
            (token.timer.due_ms, token.timer_order, instance.id, token.ticket)
            for instance in await list_stored_instances(self.harness.storage)
            for token in instance.waiting
            if token.timer
        ]:
            due_ms, _, id, ticket = min(timers)
            if due_ms > self.now_ms:
                return due_ms
            await self.trigger(id, TimerFired(ticket))
        return None

    async def read_tree(self, instance_id):
        tree = {}
        for instance in await list_stored_instances(self.harness.storage):
            if instance.id == instance_id or instance.parent_id in tree:
                order = instance.engine_data.get("order", instance.tokens)
                instance.tokens = {id: instance.tokens[id] for id in order}
                tree[instance.id] = instance
        return [*tree.values()]

    async def get_revision(self, instance_id, ticket):
        return await self.harness.engine.get_revision(instance_id, ticket)

    async def read_history(self, instance_id):
        return await self.harness.log.list_for_instance(instance_id)
