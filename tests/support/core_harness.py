"""Runs one instance on the core alone, without a store, a clock or a worker."""

from towpath.compiler import compile_definition
from towpath.core.faults import FaultPolicy
from towpath.core.handlers import InMemoryNodeHandlerRegistry
from towpath.core.history import build_log_entries, rebuild_tokens
from towpath.core.instance import Instance, Origin
from towpath.core.plan import ExecutionConfig
from towpath.core.step import create_first_step
from towpath.core.triggers import RetryIncidents, Start, TaskCompleted, TimerFired
from towpath.formats.loading import load_definition
from towpath.nodes.registration import register_bpmn_handlers

MINUTE_MS = 60_000


def compile_plan(definition, policy=FaultPolicy.INCIDENT, **execution_config):
    handlers = InMemoryNodeHandlerRegistry()
    register_bpmn_handlers(handlers)
    return compile_definition(
        load_definition(definition), ExecutionConfig(handlers=handlers, policy=policy, **execution_config)
    )


def build_event_node(event_type, config, **fields):
    return {"nodeType": "EVENT", "eventType": event_type, "config": config, **fields}


def build_increment_effect(name):
    return {"set": {name: {"+": [{"var": [name, 0]}, 1]}}}


def capture_state(instance):
    """Return all state that affects later steps, including the order of dicts."""
    return (
        (instance.state, instance.version, instance.error, instance.notes),
        (list(instance.context.items()), instance.context_bytes),
        [repr(token) for token in instance.tokens.values()],
        [(repr(scope), repr(instance.list_descendants(scope))) for scope in instance.scopes.values()],
        (instance.incident_count, instance.timers_armed, instance.find_next_timer()),
    )


class CoreHarness:
    def __init__(self, definition, context=None, seed="seed", **execution_config):
        self.plan = compile_plan(definition, **execution_config)
        origin = Origin(definition["id"], "v1", self.plan.resolve_start_node_id(None), seed, 0)
        self.instance, self.now_ms, self.history = Instance("run", origin), 0, []
        self.apply(Start(origin, context or {}))

    def apply(self, trigger):
        step = create_first_step(self.plan, self.instance)
        self.changes = step.changes
        step.apply(trigger, self.now_ms)
        for record in self.changes.records:
            self.history += build_log_entries("run", record)

    def get_token(self, node):
        return next(token for token in self.instance.tokens.values() if token.position_node_id == node)

    def send(self, node, kind, *fields):
        self.apply(kind(self.get_token(node).ticket, *fields))

    def complete(self, node, result=None):
        self.send(node, TaskCompleted, result)

    def retry(self, **variables):
        self.apply(RetryIncidents(variables))

    def advance_clock_to(self, now_ms):
        """Set the clock and fire every overdue timer, as after an outage."""
        self.now_ms = now_ms
        while (timer := self.instance.find_next_timer()) and timer[0] <= now_ms:
            self.apply(TimerFired(timer[1]))

    def rebuild_all_tokens(self):
        return rebuild_tokens(self.history, [token.id for token in self.instance.tokens.values()])

    @property
    def context(self):
        return self.instance.context

    @property
    def waiting(self):
        return sorted(token.position_node_id for token in self.instance.tokens.values() if token.wait)

    @property
    def incidents(self):
        tokens = self.instance.tokens.values()
        return {token.position_node_id: token.incident.code for token in tokens if token.incident}
