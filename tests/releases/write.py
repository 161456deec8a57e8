"""Stores instances that wait at every type of node, as this release writes them.

Run `python -m tests.releases.write` once for each release, and never change the files of an earlier one.
"""

import asyncio
import json
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import towpath as tp
from examples.custom_node import CoolOff
from tests.support.flows import build_event, build_graph, build_sequence, build_task
from tests.support.postgres import ScratchPostgres, find_binary_directory
from towpath.core.faults import describe_traceback

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/sqlite.sql"))
DAY_MS = 86_400_000
WRITTEN_MS = 1_893_456_000_000  # 2030-01-01T00:00:00Z


def build_gateway(kind, mode, **fields):
    return {"nodeType": "GATEWAY", "gatewayType": kind, "mode": mode, **fields}


def build_message_event(name, **config):
    return build_event("MESSAGE", messageName=name, resultVariable=name, **config)


def build_every_node_definition():
    spec = {"definitionID": "child", "forEach": "items", "output": "done"}
    nodes = {
        "split": build_gateway("AND", "SPLIT", joinNodeID="join"),
        "join": build_gateway("AND", "JOIN", splitNodeID="split"),
        "job": build_task("later", "job", payloadVariables=["big"]),
        "remind": build_event("TIMER", on="job", interrupts=False, timerCycle="R2/PT1H")
        | {"effects": [{"set": {"reminders": {"+": [{"var": ["reminders", 0]}, 1]}}}]},
        "declined": build_event("ERROR", on="job", errorCode="NO"),
        "slow": build_event("ESCALATION", on="job", interrupts=False, escalationCode="SLOW"),
        "retried": build_task("flaky", "retried"),
        "stuck": build_event("TIMER", timerDuration={"var": "pause"}),
        "paid": build_message_event("paid", correlationKey="key"),
        "go": build_event("SIGNAL", signalName="go", resultVariable="go"),
        "early": build_message_event("early"),
        "direct": build_message_event("direct"),
        "nap": build_event("TIMER", timerDuration="P1D"),
        "review": {"nodeType": "STATE", "config": {"assignee": "manager", "resultVariable": "review"}},
        "callback": {"nodeType": "WAIT", "config": {"timeout": "P30D", "resultVariable": "callback"}},
        "spawn": {"nodeType": "SUBPROCESS", "config": {"children": [spec], "maxParallel": 1, "resultVariable": "all"}},
        "draft": {"nodeType": "SUBPROCESS", "config": {"children": [{"definitionID": "child", "autoSubmit": False}]}},
        "cool": {"nodeType": "COOL_OFF", "config": {"minutes": 5}},
        "some": build_gateway("OR", "SPLIT", joinNodeID="merged"),
        "merged": build_gateway("OR", "JOIN", splitNodeID="some"),
        "optional": build_task("later", "optional"),
        "race": build_gateway("EVENT", "SPLIT"),
        "first": build_gateway("DISCRIMINATOR", "JOIN", originSplitNodeID="race"),
        "runner": build_task("later", "runner"),
        "never": build_message_event("never"),
        "round": build_task("counted", "rounds"),
        "again": build_gateway("XOR", "SPLIT", maxLoopIterations=3),
    }
    single_node_branches = ["retried", "stuck", "nap", "review", "callback", "spawn", "draft", "cool", "go"]
    paths = [["start", "split", "join", "end"], *(["split", name, "join"] for name in single_node_branches)]
    paths += [["split", "job", "join"], ["declined", "join"], ["remind", "end"], ["slow", "end"]]
    paths += [["split", "paid", "early", "direct", "join"], ["split", "round", "again", "round"], ["again", "join"]]
    paths += [["split", "some", "optional", "merged", "join"], ["some", "merged"]]
    paths += [["split", "race", "runner", "first", "join"], ["race", "never", "first"]]
    edge_fields = {
        ("review", "join"): {"action": "approve"},
        ("some", "merged"): {"isDefault": True},
        ("again", "round"): {"isDefault": True},
        ("again", "join"): {"isLoopEscalation": True},
    }
    definition = build_graph("every-node", nodes, *paths)
    for edge in definition["edges"]:
        edge |= edge_fields.get((edge["sourceNodeID"], edge["destinationNodeID"]), {})
    return definition


def under_bpmn_rules():
    rounds = {"count": 3, "sequential": True, "indexVariable": "item", "output": {"var": "r"}, "resultVariable": "rs"}
    nodes = {
        "scope": {"nodeType": "SCOPE", "mapping": {"inputs": {"own": 7}, "outputs": {"out": {"var": "own"}}}},
        "inside": {"nodeType": "START", "parentNodeID": "scope"},
        "each": build_task("later", "r") | {"parentNodeID": "scope", "multiInstance": rounds},
        "both": build_gateway("AND", "JOIN"),
    }
    paths = ["start", "scope", "both", "end"], ["start", "both"], ["inside", "each"]
    return build_graph("bpmn", nodes, *paths) | {"rules": "bpmn"}


def create_app(url, clock_ms):
    """The app has no poller, so call `app.session().run_due_work()`."""
    app = tp.App(url)
    app.settings.clock_ms = clock_ms
    app.node_type(CoolOff)
    return app


async def write_database(url):
    listener = create_app(url, lambda: WRITTEN_MS)
    listener.on("case.external.waiting", name="partner")(print)
    await listener.open(work=False)
    await listener.close()

    app = create_app(url, lambda: WRITTEN_MS)

    @app.task(retry=tp.Retry(delay="PT10M", max_delay="PT10M"))
    async def flaky():
        raise OSError("down")

    @app.task(retry=tp.Retry(delay="PT10M", max_delay="PT10M"))
    async def counted(rounds: int = 0):
        if rounds == 2:
            raise OSError("down")
        return rounds + 1

    nightly = build_sequence("nightly", a=build_task("later", "a"))
    nightly["nodes"]["start"]["config"] = {"triggerType": "TIMER", "timerDate": "2030-01-02T00:00:00Z"}
    async with app:
        for definition in (
            build_sequence("child", a=build_task("later", "done")),
            build_every_node_definition(),
            under_bpmn_rules(),
            nightly,
        ):
            await app.deploy(definition)
        await app.deploy(build_sequence("empty"))
        await app.start("empty", id="pruned")
        await app.prune(0, refuse_ids_for="P1000D")
        await app.start("empty", {"kept": "\x00é"}, id="ended")
        context = {"key": 42, "items": [1, 2], "big": "x" * 4000}
        run = await app.start("every-node", context, id="order", requester="clerk")
        await app.start("bpmn", id="imported")
        await app.session().run_due_work()
        await app.send("early", payload="kept", id="message-1", ttl="P1000D")
        await run.send("direct", "mail")
        await app.signal("go", "signalled")  # This stays a stored command, since no due work is run afterwards.


async def write_through_ports():
    """Return the content of a user's own `StateStorage` and `ActivityLogStorage`."""
    storage, log, registry = tp.InMemStateStorage(), tp.InMemActivityLogStorage(), tp.InMemWorkflowRegistry()
    registry.add(under_bpmn_rules())
    await create_ports_engine(storage, log, registry, []).start("bpmn")
    return {"instances": storage.to_json(), "log": log.to_json(), "definitions": registry.to_json()}


def create_ports_engine(storage, log, registry, dispatched):
    class Dispatcher:
        def dispatch(self, instance_id, ticket, task_type, payload, context):
            dispatched.append(ticket)

    return (
        tp.WorkflowEngineBuilder()
        .with_state_storage(storage)
        .with_activity_log_storage(log)
        .with_definition_registry(registry)
        .with_task_dispatcher(Dispatcher())
        .with_engine_notifier(tp.LoggingEngineNotifier())
        .with_error_handler(tp.LoggingEngineErrorHandler())
        .with_condition_evaluator(tp.JsonLogicEvaluator())
        .with_in_process_lock()
        .build()
    )


def describe_relative_traceback(error):
    """History keeps tracebacks, and these must not name the directories of the machine that wrote them."""
    return describe_traceback(error).replace(f"{Path(__file__).parents[2]}/", "")


@mock.patch("towpath.services.jobs.attempt.describe_traceback", describe_relative_traceback)
def main():
    output_directory = Path(__file__).parent / version("towpath")
    output_directory.mkdir()
    (output_directory / "ports.json").write_text(json.dumps(asyncio.run(write_through_ports())) + "\n")
    with tempfile.TemporaryDirectory() as temporary_directory:
        asyncio.run(write_database(path := f"{temporary_directory}/towpath.db"))
        with closing(sqlite3.connect(path)) as db:
            (output_directory / "sqlite.sql").write_text("\n".join(db.iterdump()) + "\n")
    with ScratchPostgres() as server:
        asyncio.run(write_database(server.url))
        dump = [find_binary_directory() / "pg_dump", "--inserts", "--no-owner", "--schema=towpath", server.url]
        lines = subprocess.check_output(dump, text=True).splitlines(keepends=True)
        (output_directory / "postgres.sql").write_text(
            "".join(line for line in lines if not line.startswith(("--", "\\", "\n")))
        )


if __name__ == "__main__":
    main()
