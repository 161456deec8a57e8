"""What a deployed version subscribes to: the triggers of its top-level START nodes, and its message names."""

from collections.abc import Iterator

from towpath._util.time import Slot
from towpath.model.configs import TriggerType
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import MessageEventNode, StartNode, convert_start_event, parse_start_schedule
from towpath.storage import starts
from towpath.storage.correlation import insert_message_uses
from towpath.storage.database import Procedure
from towpath.storage.starts import StartKey, build_start_name


def replace_starts(definition: WorkflowDefinition, now_ms: int, *, resume_timers: bool) -> Procedure[None]:
    """Replace the start subscriptions of a definition with those of its new current version.

    An unchanged timer keeps its next occurrence, so that frequent deployments neither reset nor repeat it. With
    `resume_timers`, a timer that an earlier current version had continues from its last occurrence.
    """
    occurrences = dict(_list_starts(definition, now_ms))
    active_keys = yield from starts.deactivate_other_starts(definition.id, occurrences.keys())
    if resume_timers:
        for key, occurrence in (yield from starts.read_inactive_starts(definition.id)).items():
            if key in occurrences and isinstance(node := definition.nodes[key.node_id], StartNode):
                if occurrence and occurrence.due_ms <= now_ms:
                    # Missed occurrences are skipped, except the final one, so that a past date still fires once.
                    occurrence = parse_start_schedule(node.config).advance(occurrence, now_ms, 0)[1] or occurrence
                occurrences[key] = occurrence
    added = {key: occurrence for key, occurrence in occurrences.items() if key not in active_keys}
    yield from starts.insert_starts(definition.id, added)


def _list_starts(definition: WorkflowDefinition, now_ms: int) -> Iterator[tuple[StartKey, Slot | None]]:
    """Yield each triggered start, with its first occurrence if it is a timer that has one."""
    for node in definition.nodes.values():
        if not isinstance(node, StartNode) or node.parent_node_id:
            continue
        config, kind = node.config, node.config.trigger_type
        if kind is TriggerType.TIMER:
            schedule = parse_start_schedule(config)
            name = build_start_name(kind, repr((config.timer_date, config.timer_cycle, config.time_zone)))
            yield StartKey(node.id, name), None if schedule.has_ended(now_ms) else schedule.get_first_slot(now_ms)
        elif kind is not TriggerType.MANUAL:
            name = build_start_name(kind, config.message_name if kind is TriggerType.MESSAGE else config.signal_name)
            yield StartKey(node.id, name), None


def register_message_process(definition: WorkflowDefinition) -> Procedure[None]:
    """Record the message names of a `camunda8` process. The rows outlive the version, because its instances do."""
    if definition.message_correlation == "camunda8":
        yield from insert_message_uses(definition.id, _list_message_uses(definition))


def _list_message_uses(definition: WorkflowDefinition) -> Iterator[tuple[str, str]]:
    for node in map(convert_start_event, definition.nodes.values()):
        if isinstance(node, MessageEventNode) and not node.throw and node.config.correlation_key is not None:
            yield node.config.message_name, "catch"
        elif isinstance(node, StartNode) and node.config.trigger_type is TriggerType.MESSAGE:
            yield node.config.message_name or "", "start"
