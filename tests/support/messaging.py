"""Definitions that wait for, throw and start on messages and signals, and a fake clock."""

from datetime import datetime

from tests.support.flows import build_event, build_graph, wait_until

NOON_MS = round(datetime.fromisoformat("2030-03-30T12:00Z").timestamp() * 1000)
HOUR_MS = 3_600_000


def build_message_event(name="paid", key=None, result="got", **options):
    return build_event("MESSAGE", messageName=name, correlationKey=key, resultVariable=result, **options)


def build_signal_event(name="go", result="got", **options):
    return build_event("SIGNAL", signalName=name, resultVariable=result, **options)


def build_throw_event(node, *variables):
    config = {name: value for name, value in node["config"].items() if name != "resultVariable"}
    return node | {"throw": True, "config": config | {"payloadVariables": list(variables)}}


def set_start_trigger(definition, trigger_type, **config):
    start = {"nodeType": "START", "config": {"triggerType": trigger_type, "resultVariable": "cause", **config}}
    return definition | {"nodes": definition["nodes"] | {"start": start}}


def build_event_gateway(before=None, **events):
    """An event-based gateway with a branch for each of `events`, after the optional node `before`."""
    leading_nodes = {"before": before} if before else {}
    nodes = {**leading_nodes, "race": {"nodeType": "GATEWAY", "gatewayType": "EVENT", "mode": "SPLIT"}, **events}
    return build_graph("flow", nodes, ["start", *leading_nodes, "race"], *(["race", name, "end"] for name in events))


def build_loop(id="flow", **nodes):
    split = {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "SPLIT"}
    definition = build_graph(id, {**nodes, "x": split}, ["start", *nodes, "x"])
    definition["edges"] += [
        {"sourceNodeID": "x", "destinationNodeID": "end", "condition": {"var": "stop"}},
        {"sourceNodeID": "x", "destinationNodeID": next(iter(nodes)), "isDefault": True},
    ]
    return definition


class FakeClock:
    """Apps with this clock do not poll, so a test calls `run_due_work`."""

    def __init__(self, *apps):
        self.now_ms = NOON_MS
        for app in apps:
            app.settings.clock_ms = lambda: self.now_ms


async def run_due_work(app):
    await app.session().run_due_work()


async def wait_for_incident_code(app):
    """Wait for an incident, and return its code."""

    async def list_instances_with_incidents():
        return (await app.instances(with_incidents=True)).items

    return (await app.run((await wait_until(list_instances_with_incidents))[0].id).instance()).incidents[0].code


async def get_context(run):
    return (await run.instance()).context
