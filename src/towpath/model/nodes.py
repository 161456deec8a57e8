"""The nodes of a definition: one class for each combination of `nodeType`, `gatewayType`, `mode` and `eventType`."""

from enum import StrEnum
from typing import Annotated, Any, ClassVar, get_type_hints

from msgspec.structs import asdict

from towpath._util.time import Schedule, parse_schedule
from towpath.model import configs
from towpath.model.base import Count, Described, Identifier, Record, describe
from towpath.model.configs import StartConfig, TriggerType


class NodeType(StrEnum):
    """The built-in values of `nodeType`."""

    START = "START"
    END = "END"
    TASK = "TASK"
    GATEWAY = "GATEWAY"
    EVENT = "EVENT"
    STATE = "STATE"
    WAIT = "WAIT"
    SUBPROCESS = "SUBPROCESS"
    SCOPE = "SCOPE"


class GatewayType(StrEnum):
    """The values of `gatewayType`."""

    XOR = "XOR"
    AND = "AND"
    OR = "OR"
    EVENT = "EVENT"
    DISCRIMINATOR = "DISCRIMINATOR"


class GatewayMode(StrEnum):
    """Whether a gateway splits or joins."""

    SPLIT = "SPLIT"
    JOIN = "JOIN"


class EventType(StrEnum):
    """The values of `eventType`."""

    MESSAGE = "MESSAGE"
    SIGNAL = "SIGNAL"
    TIMER = "TIMER"
    ERROR = "ERROR"
    ESCALATION = "ESCALATION"


class SetEffect(Record, frozen=True, kw_only=True):
    """Assigns variables. Every expression reads the context as it was before the effect."""

    set: Annotated[dict[str, Any], describe("Maps variable names to JSONLogic.")]


class WorkflowNode(Described, frozen=True, kw_only=True):
    """Base class of all nodes."""

    id: Annotated[Identifier, describe("Default: the node's key, which it must equal.")]
    effects: Annotated[tuple[str | SetEffect, ...], describe("Effect names and `set` objects, run on entry.")] = ()
    parent_node_id: Annotated[str | None, describe("The SCOPE that contains this node.")] = None
    mapping: Annotated[configs.VariableMapping | None, describe("The node's input and output mappings.")] = None
    multi_instance: Annotated[configs.MultiInstance | None, describe("Runs the activity several times.")] = None

    node_type: ClassVar[str]


class StartNode(WorkflowNode, frozen=True, kw_only=True):
    """A start event of an instance or a SCOPE."""

    node_type = NodeType.START
    config: configs.StartConfig = configs.StartConfig()


class EndNode(WorkflowNode, frozen=True, kw_only=True):
    """An end event, which consumes a token."""

    node_type = NodeType.END
    config: configs.EndConfig = configs.EndConfig()


class ActivityNode(WorkflowNode, frozen=True, kw_only=True):
    """Base class of the nodes that do work and can have boundary events."""


class TaskNode(ActivityNode, frozen=True, kw_only=True):
    """A service task, which a registered handler executes."""

    node_type = NodeType.TASK
    config: configs.TaskConfig = configs.TaskConfig()


class StateNode(ActivityNode, frozen=True, kw_only=True):
    """A user task, which waits until a user takes one of its actions."""

    node_type = NodeType.STATE
    config: configs.StateConfig = configs.StateConfig()


class WaitNode(ActivityNode, frozen=True, kw_only=True):
    """Waits for a callback from another system."""

    node_type = NodeType.WAIT
    config: configs.WaitConfig = configs.WaitConfig()


class SubprocessNode(ActivityNode, frozen=True, kw_only=True):
    """Starts child instances and waits for them."""

    node_type = NodeType.SUBPROCESS
    config: configs.SubprocessConfig = configs.SubprocessConfig()


class ScopeNode(ActivityNode, frozen=True, kw_only=True):
    """An embedded subprocess or an event subprocess. It contains the nodes whose `parentNodeID` is its id."""

    node_type = NodeType.SCOPE
    triggered_by_event: Annotated[bool, describe("Makes this an event subprocess, which has no edges.")] = False


class CustomNode(ActivityNode, frozen=True, kw_only=True):
    """A node of a type that the user registers. Its handler defines the type of `config`."""

    type_name: Annotated[str, describe("The `nodeType` of the file, in upper case.")]
    config: dict[str, Any] = {}  # noqa: RUF012 - msgspec copies an empty default

    @property
    def node_type(self) -> str:  # type: ignore[override]
        """The registered type, which equals `type_name`."""
        return self.type_name


class GatewayNode(WorkflowNode, frozen=True, kw_only=True):
    """Base class of the gateways."""

    node_type = NodeType.GATEWAY
    gateway_type: ClassVar[GatewayType]
    mode: ClassVar[GatewayMode]


class GatewayXORSplitNode(GatewayNode, frozen=True, kw_only=True):
    """An exclusive split: takes the first edge whose condition is true, or else the default edge."""

    gateway_type = GatewayType.XOR
    mode = GatewayMode.SPLIT
    max_loop_iterations: Annotated[Count | None, describe("How often the back edge may be taken.")] = None


class GatewayXORJoinNode(GatewayNode, frozen=True, kw_only=True):
    """An exclusive join: passes every token on without waiting."""

    gateway_type = GatewayType.XOR
    mode = GatewayMode.JOIN


class GatewayANDSplitNode(GatewayNode, frozen=True, kw_only=True):
    """A parallel split: takes every edge."""

    gateway_type = GatewayType.AND
    mode = GatewayMode.SPLIT
    join_node_id: Annotated[str | None, describe("The id of the matching AND join.")] = None


class GatewayANDJoinNode(GatewayNode, frozen=True, kw_only=True):
    """A parallel join: waits for every branch of its split."""

    gateway_type = GatewayType.AND
    mode = GatewayMode.JOIN
    split_node_id: Annotated[str | None, describe("The id of the matching AND split.")] = None


class GatewayORSplitNode(GatewayNode, frozen=True, kw_only=True):
    """An inclusive split: takes every edge whose condition is true, or else the default edge."""

    gateway_type = GatewayType.OR
    mode = GatewayMode.SPLIT
    join_node_id: Annotated[str | None, describe("The id of the matching OR join.")] = None


class GatewayORJoinNode(GatewayNode, frozen=True, kw_only=True):
    """An inclusive join: waits for the branches that its split took."""

    gateway_type = GatewayType.OR
    mode = GatewayMode.JOIN
    split_node_id: Annotated[str | None, describe("The id of the matching OR split.")] = None


class GatewayEventSplitNode(GatewayNode, frozen=True, kw_only=True):
    """An event-based gateway: starts a race between its branches."""

    gateway_type = GatewayType.EVENT
    mode = GatewayMode.SPLIT


class GatewayDiscriminatorNode(GatewayNode, frozen=True, kw_only=True):
    """Lets the first branch of a race pass and cancels the others."""

    gateway_type = GatewayType.DISCRIMINATOR
    mode = GatewayMode.JOIN
    origin_split_node_id: Annotated[str | None, describe("The race's EVENT split. Default: the nearest.")] = None


class EventNode(WorkflowNode, frozen=True, kw_only=True):
    """An intermediate event, or a boundary event if it has `attached_to_node_id`."""

    node_type = NodeType.EVENT
    event_type: ClassVar[EventType]
    attached_to_node_id: Annotated[str | None, describe("The activity of this boundary event.")] = None
    cancel_activity: Annotated[bool, describe("Makes a boundary event interrupting, as ERROR always is.")] = False
    throw: Annotated[bool, describe("Sends the message or signal instead of waiting for it.")] = False

    @property
    def interrupts(self) -> bool:
        """Whether this boundary event cancels its attached activity when it fires."""
        return self.cancel_activity or self.event_type is EventType.ERROR

    @property
    def waits_inline(self) -> bool:
        """Whether this event, as an intermediate event, is a catch event at which a token waits."""
        return not self.throw and self.event_type not in (EventType.ERROR, EventType.ESCALATION)


class MessageEventNode(EventNode, frozen=True, kw_only=True):
    """Waits for a message, or sends one."""

    event_type = EventType.MESSAGE
    config: configs.MessageEventConfig = configs.MessageEventConfig()


class SignalEventNode(EventNode, frozen=True, kw_only=True):
    """Waits for a signal, or broadcasts one."""

    event_type = EventType.SIGNAL
    config: configs.SignalEventConfig = configs.SignalEventConfig()


class TimerEventNode(EventNode, frozen=True, kw_only=True):
    """Waits for a date, a duration or a cycle."""

    event_type = EventType.TIMER
    config: configs.TimerEventConfig = configs.TimerEventConfig()


class ErrorEventNode(EventNode, frozen=True, kw_only=True):
    """Catches an error as a boundary event, or throws one as an intermediate event."""

    event_type = EventType.ERROR
    config: configs.ErrorEventConfig = configs.ErrorEventConfig()


class EscalationEventNode(EventNode, frozen=True, kw_only=True):
    """Catches an escalation as a boundary event, or throws one as an intermediate event."""

    event_type = EventType.ESCALATION
    config: configs.EscalationEventConfig = configs.EscalationEventConfig()


def is_event_subprocess(node: WorkflowNode | None) -> bool:
    """Return whether `node` is a SCOPE with `triggeredByEvent`."""
    return isinstance(node, ScopeNode) and node.triggered_by_event


_EVENT_NODE_TYPES = {
    TriggerType(node_type.event_type): (node_type, get_type_hints(node_type)["config"])
    for node_type in (MessageEventNode, SignalEventNode, TimerEventNode, ErrorEventNode, EscalationEventNode)
}


def convert_start_event[T: WorkflowNode | None](node: T) -> T | EventNode:
    """Return the START of an event subprocess as an event attached to its SCOPE, and any other `node` unchanged.

    Such a START subscribes and fires like a boundary event.
    """
    if not (isinstance(node, StartNode) and node.parent_node_id and node.config.trigger_type in _EVENT_NODE_TYPES):
        return node
    node_type, config_type = _EVENT_NODE_TYPES[node.config.trigger_type]
    config = config_type(**{name: getattr(node.config, name, None) for name in config_type.__struct_fields__})
    fields = asdict(node) | {"config": config}
    return node_type(**fields, attached_to_node_id=node.parent_node_id, cancel_activity=node.config.interrupting)


def parse_start_schedule(config: StartConfig) -> Schedule:
    date, cycle = (
        (text.strip() or None) if isinstance(text, str) else None for text in (config.timer_date, config.timer_cycle)
    )
    return parse_schedule(date=date, cycle=cycle, zone=config.time_zone)
