"""The full report of one instance, which `show`, `run` and `demo` print."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from towpath.app.run import Run
from towpath.cli.output import format_time, format_value, print_line, print_result, print_section, write_json
from towpath.compiler.lowering import lower_definition
from towpath.core.history import ActivityLogEntry, ActivityLogEntryType as Log
from towpath.core.tokens import Token, WaitKind
from towpath.core.view import WorkflowInstance
from towpath.model import nodes
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import convert_start_event
from towpath.presentation.json_forms import to_wire
from towpath.presentation.timeline import build_timeline, describe_event_subprocess, format_candidates
from towpath.storage.listings import InstanceSummary, JobStatus, Page

_JOIN_DESCRIPTIONS = {
    "all": "all its children to succeed",
    "any": "one child to succeed",
    "settled": "all its children to end",
}


@dataclass(frozen=True)
class Report:
    instance: WorkflowInstance
    definition: WorkflowDefinition
    jobs: list[JobStatus]
    history: list[ActivityLogEntry]
    children: Page[InstanceSummary]

    def print(self, json: bool) -> None:
        instance = self.instance
        if json:
            parts = {"jobs": self.jobs, "children": self.children, "history": self.history}
            write_json(to_wire(instance) | {name: to_wire(part) for name, part in parts.items()})
            return
        version, started = instance.definition_version[:12], format_time(instance.created_ms)
        print_line(f"Instance {instance.id} of {instance.definition_id} (version {version}), started {started}")
        relations = {"Parent": instance.parent_id, "Requester": instance.requester, "Beneficiary": instance.beneficiary}
        for label, name in relations.items():
            if name:
                print_line(f"{label}: {name}")
        rows = list(build_timeline(self.definition, self.history))
        print_section("Timeline (UTC)", [[row.time, row.node, row.text] for row in rows], [row.style for row in rows])
        print_section("Labels", [[name, value] for name, value in instance.labels.items()])
        print_section("Variables", [[name, format_value(value)] for name, value in instance.context.items()])
        print_section("Waiting", list(_format_waiting_rows(self.definition, instance.waiting, self.jobs, self.history)))
        self._print_children()
        for incident in instance.incidents:
            cause = [f"{incident.code}: {incident.message}", *(incident.traceback or "").splitlines()]
            title = f"Incident at {incident.node_id}, since {format_time(incident.opened_ms)}"
            print_section(title, [[line] for line in cause])
        print_line()
        print_line(format_status(instance))

    def _print_children(self) -> None:
        children = self.children.items
        rows = [[item.id, item.definition_id, item.state, "incident" if item.incidents else ""] for item in children]
        print_section("Children", rows, list(map(get_instance_style, children)))
        if cursor := self.children.next_cursor:
            print_line(f"  For more: towpath list {shlex.join(['--parent', self.instance.id, '--cursor', cursor])}")


async def read_report(run: Run) -> Report:
    instance, definition = await run.instance(), await run.definition()
    return Report(instance, definition, await run.jobs(), await run.history(), await run.children())


async def print_status(run: Run, json: bool) -> None:
    instance = await run.instance()
    print_result(json, instance, format_status(instance))


def get_instance_style(instance: InstanceSummary) -> str:
    return "red" if instance.incidents else ""


def format_status(instance: WorkflowInstance) -> str:
    text = f"{instance.id} is {instance.state}"
    if error := instance.error:
        text += f": {error.code} {error.message}".rstrip()
    if incidents := instance.incidents:
        text += f", with an incident at {', '.join(sorted({incident.node_id for incident in incidents}))}"
    return text


def _format_waiting_rows(
    definition: WorkflowDefinition,
    tokens: Sequence[Token],
    jobs: Sequence[JobStatus],
    history: Sequence[ActivityLogEntry],
) -> Iterator[list[str]]:
    jobs_by_ticket, children = {job.ticket: job for job in jobs}, _get_child_states_by_token(history)
    actions = defaultdict(list)
    for edge in lower_definition(definition)[1]:
        actions[edge.source_node_id].append(edge.action or "")
    for token in tokens:
        node = convert_start_event(definition.nodes[token.position_node_id])
        parts = [_describe_wait(token, node, actions[node.id])]
        if isinstance(node, nodes.SubprocessNode):
            states = Counter(children[token.id].values())
            parts += [f"{count} {state}" for state, count in sorted(states.items())]
        if job := jobs_by_ticket.get(token.ticket):
            parts.append(_describe_job(job))
        if token.timer:
            verb = "times out" if isinstance(node, nodes.WaitNode) else "due"
            parts.append(f"{verb} {format_time(token.timer.due_ms)}")
        if subprocess := describe_event_subprocess(definition, node.id):
            parts.append(f"starts {subprocess}")
        elif activity_id := getattr(node, "attached_to_node_id", None):
            parts.append(f"attached to {activity_id}")
        yield [node.id, ", ".join(filter(None, parts)) or node.name or node.id]


def _describe_wait(token: Token, node: object, actions: Sequence[str]) -> str:
    wait = token.wait
    assert wait
    if isinstance(node, nodes.SubprocessNode):
        join = node.config.join
        return f"{join} of its children to succeed" if isinstance(join, int) else _JOIN_DESCRIPTIONS[join]
    if isinstance(node, nodes.ErrorEventNode):
        return f"error {node.config.error_code}"
    if isinstance(node, nodes.EscalationEventNode):
        return f"escalation {node.config.escalation_code}"
    match wait.kind:
        case WaitKind.USER_TASK:
            candidates = format_candidates(wait.name, wait.candidate_groups)
            return f"{candidates} to act ({', '.join(actions)}), ticket {token.ticket}"
        case WaitKind.EXTERNAL:
            return f"a callback with token {wait.key}"
        case WaitKind.OTHER:
            return ""
    return f"{wait.kind} {wait.name}".rstrip() + ("" if wait.key is None else f" with key {wait.key}")


def _get_child_states_by_token(history: Sequence[ActivityLogEntry]) -> dict[str | None, dict[str, str]]:
    """Return, for each token, the last recorded state of each child that its current node instance spawned."""
    children: dict[str | None, dict[str, str]] = defaultdict(dict)
    for entry in history:
        if entry.type in (Log.CHILD_SPAWNED, Log.CHILD_ENDED) and entry.detail:
            children[entry.token_id][entry.detail["child_id"]] = entry.detail.get("state", "unfinished").lower()
        elif entry.type in (Log.NODE_COMPLETED, Log.TOKEN_CANCELED):
            children.pop(entry.token_id, None)
        elif entry.type is Log.INCIDENT_RETRIED:  # A retry replaces the children that did not succeed.
            states = children[entry.token_id].items()
            children[entry.token_id] = {id: state for id, state in states if state in ("unfinished", "succeeded")}
    return children


def _describe_job(job: JobStatus) -> str:
    if job.claimed:
        return f"a worker is running attempt {job.failures + 1}"
    if job.retry_ms is not None:
        return f"attempt {job.failures + 1} is due {format_time(job.retry_ms)}"
    return "no worker has claimed it"
