"""Checks a finished chaos run using only the database's rows and the clients' logs. It opens no `App`."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.chaos.workload import PAUSE_MS, read_calls
from towpath.core.history import TYPE_CODES, ActivityLogEntryType as Log
from towpath.storage.snapshots import decode_instance

_EXPECTED_NODES = {
    "order": {"reserve": "result", "ship": "result", "paid": "message", "pause": "timer", "parts": "child join"},
    "part": {"pack": "result", "pause": "timer", "notify": "throw"},
    "label": {"start": "message start"},
}
"""The nodes that each instance must complete exactly once."""


class InstanceRecord(NamedTuple):
    definition: str
    state: str
    parent: str | None
    version: int
    context: dict
    versions: list
    timestamps: dict
    """The timestamps of the history entries, by entry type and node."""

    def get_timestamps(self, entry_type, node=None):
        return self.timestamps.get((TYPE_CODES[entry_type], node), [])


class CheckReport:
    def __init__(self):
        self.checked, self.findings = Counter(), []

    def expect(self, invariant, subject, actual, *allowed):
        self.checked[invariant] += 1
        if actual not in allowed:
            self.findings.append(
                f"{invariant}: {subject}: found {actual!r}, expected {' or '.join(map(repr, allowed))}"
            )


def check_run(rows, client_logs):
    report, instances = CheckReport(), _read_instances(rows)
    calls = {key: statuses for log in client_logs for key, statuses in read_calls(log).items()}
    _check_calls(report, calls, instances)
    for id, instance in instances.items():
        _check_history(report, id, instance)
        if instance.definition == "order":
            report.expect("order was requested", id, ("start", id) in calls, True)
            _check_values(report, id, instance.context)
    _check_children(report, instances)
    report.expect("no leftover rows", "work tables", rows.count_remaining_work(), {})
    for table in ("messages", "leases", "outbox"):
        report.expect("no leftover rows", table, rows.count(table), 0)
    return report


def _read_instances(rows):
    instances = {}
    columns = "id, definition_id, state, parent_id, version, origin, snapshot"
    for id, definition, state, parent, version, origin, snapshot in rows(f"SELECT {columns} FROM tp.instances"):
        context = decode_instance(id, version, state, origin, [snapshot]).context
        instances[id] = InstanceRecord(definition, state, parent, version, context, [], defaultdict(list))
    for id, version, at_ms, entries in rows(
        "SELECT instance_id, version, at_ms, entries FROM tp.history WHERE aside = 0"
    ):
        if instance := instances.get(id):
            instance.versions.append(version)
            for code, _, node, *_ in json.loads(entries):
                instance.timestamps[code, node].append(at_ms)
    return instances


def _check_calls(report, calls, instances):
    for (kind, order), statuses in calls.items():
        instance = instances.get(order)
        if kind == "start":
            applied = instance and len(instance.get_timestamps(Log.NODE_COMPLETED, "start"))
        elif kind == "pay":
            applied = instance and len(instance.get_timestamps(Log.NODE_COMPLETED, "paid"))
        else:
            applied = instance and len(instance.get_timestamps(Log.VARIABLES_SET))
        if statuses[-1] in ("done", "duplicate"):
            report.expect(f"acknowledged {kind} applied once", order, applied or 0, 1)
        else:
            report.expect("unacknowledged call applied at most once", f"{kind} {order}", applied or 0, 0, 1)
        if statuses[-1] == "duplicate":
            report.expect(
                "only a repeated call is a duplicate", f"{kind} {order}", statuses.count("attempted") > 1, True
            )


def _check_history(report, id, instance):
    report.expect("instance succeeded", id, instance.state, "SUCCEEDED")
    report.expect("history has each step", id, sorted(instance.versions), list(range(1, instance.version + 1)))
    for node, invariant in _EXPECTED_NODES[instance.definition].items():
        completion_times = instance.get_timestamps(Log.NODE_COMPLETED, node)
        report.expect(f"{invariant} applied once", f"{id} at {node}", len(completion_times), 1)
        if invariant == "timer" and completion_times:
            waited_ms = completion_times[0] - instance.get_timestamps(Log.NODE_ENTERED, node)[0]
            report.expect("timer not early", f"{id} after {waited_ms} ms", waited_ms >= PAUSE_MS, True)


def _check_values(report, id, context):
    expected = {"reserved": f"reserve {id}", "shipped": f"ship {id}", "payment": f"paid {id}"}
    expected["packed"] = [f"pack {part}" for part in context["parts"]]
    report.expect("variables have the expected values", id, {name: context.get(name) for name in expected}, expected)


def _check_children(report, instances):
    expected, children, labels = Counter(), Counter(), Counter()
    for id, instance in instances.items():
        if instance.definition == "order":
            expected.update((id, part) for part in instance.context["parts"])
        elif instance.definition == "part":
            children[instance.parent, instance.context["part"]] += 1
        else:
            part = instance.context["label"]["part"]
            labels[part.partition("/")[0], part] += 1
    for key in expected | children | labels:
        report.expect("child spawned once", key[1], children[key], expected[key])
        report.expect("thrown message started one instance", key[1], labels[key], expected[key])
