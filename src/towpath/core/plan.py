"""The executable form of a definition, as `towpath.compiler` produces it.

The compiler resolves each difference between the rule sets to a property of a `PlanNode`.

A capability is an effect, node type or condition evaluator that a process needs in order to step an instance. Its name
is shown to users and stored in the database, so the spelling must not change.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Protocol

from towpath._util.errors import InvalidValue, TowpathError
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath.core.faults import EngineFaultType, Fault, FaultPolicy, StaleTrigger
from towpath.core.tokens import NewTokenPerIterationStrategy, Token, TokenStrategy
from towpath.core.triggers import TicketTrigger
from towpath.expressions.jsonlogic import ConditionEvaluator, JsonLogicEvaluator, Rule
from towpath.model.configs import TriggerType
from towpath.model.definition import ModelSchema, WorkflowDefinition, WorkflowEdge
from towpath.model.diagnostics import ValidationError
from towpath.model.nodes import StartNode, WorkflowNode

if TYPE_CHECKING:
    from towpath.inputs.contract import InputContract

CUSTOM_EVALUATOR = "a custom condition_evaluator"


def name_effect(name: str) -> str:
    return f"effect {name!r}"


def name_node_type(node_type: str) -> str:
    return f"node type {node_type.upper()!r}"


def name_task_type(task_type: str) -> str:
    return f"task type {task_type!r}"


def format_capabilities(capabilities: Iterable[str]) -> str:
    return ", ".join(sorted(capabilities))


class MissingCapability(TowpathError):
    """This process lacks an effect, node type or condition evaluator of the instance's definition. Nothing changed."""

    def __init__(
        self,
        definition_id: str,
        instance_id: str,
        required: frozenset[str],
        missing: frozenset[str],
        remedy: str = "register it on the App or the builder",
    ) -> None:
        super().__init__(
            f"definition {definition_id!r} requires {format_capabilities(missing)}, which this process has not "
            f"registered: {remedy}"
        )
        self.definition_id, self.instance_id = definition_id, instance_id
        self.required, self.missing = required, missing

    def with_remedy(self, remedy: str) -> MissingCapability:
        """Return a copy of this error whose message suggests `remedy`."""
        return MissingCapability(self.definition_id, self.instance_id, self.required, self.missing, remedy)


type Effect = Callable[[dict[str, Any]], Mapping[str, Any] | None]
"""A user's pure function from the variables to those that it changes."""
type Assignments = Callable[[dict[str, Any]], dict[str, Any]]
"""A compiled effect or mapping: a function from the visible variables to a dict of updates."""
type ResultMapper = Callable[[Any, dict[str, Any], Mapping[str, Any]], dict[str, Any]]
"""A function from a result, its updates without a mapping and the visible variables to the final updates."""


class GeneratedNodeType(StrEnum):
    """The types of the nodes that lowering generates."""

    SPLIT = "BPMN/SPLIT"
    AND_ENTRY = "BPMN/AND"
    OR_JOIN = "BPMN/OR"
    MULTI_INSTANCE_BODY = "BPMN/ROUNDS"
    ITERATION_END = "BPMN/ROUND_END"


class HandlerBase[StepType, Config, Prepared]:
    """The members of `NodeHandler`. `Step` depends on this module, so its type is a parameter here."""

    node_type: str
    config_type: type[Config] | None = None
    """For a custom node type: the struct to which a node's `config` is converted."""
    effects_on_entry = True
    """False if the handler runs the node's effects itself, with `Step.pass_through`."""

    def validate(self, node: Any, config: Config, edges: Sequence[WorkflowEdge]) -> Iterable[str | ValidationError]:
        """Yield the validation errors of a custom `node`, given its converted `config` and its outgoing `edges`."""
        return ()

    def prepare(self, node: PlanNode[Config, Prepared], plan: Plan) -> Prepared | None:
        """Return the value of `node.prepared`. The compiler calls this once for each node of `plan`."""
        return None

    def enter(self, step: StepType, token: Token, node: PlanNode[Config, Prepared]) -> None:
        """Handle the arrival of `token` at `node`. End with `step.wait` or `step.take`, or raise `Fault`."""
        raise NotImplementedError

    def trigger(self, step: StepType, token: Token, node: PlanNode[Config, Prepared], trigger: TicketTrigger) -> None:
        """Apply `trigger` to the waiting `token`. To reject it, raise `Refused` before changing anything."""
        raise StaleTrigger(f"node {node.id!r} ({node.model.node_type}) does not take {type(trigger).__name__}")

    def withdraw(self, step: StepType, token: Token, node: PlanNode[Config, Prepared]) -> None:
        """Remove the handler state of `token`, which is being cancelled. The engine removes its job and timer."""


type BoundHandler = HandlerBase[Any, Any, Any]


class HandlerLookup(Protocol):
    def get(self, node_type: str, /) -> BoundHandler | None: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class ExecutionConfig:
    """The parts of the core that an application can replace."""

    handlers: HandlerLookup
    policy: FaultPolicy
    effects: Mapping[str, Effect] = field(default_factory=dict)
    evaluator: ConditionEvaluator = field(default_factory=JsonLogicEvaluator)
    strategy: TokenStrategy = field(default_factory=NewTokenPerIterationStrategy)
    limits: Limits = DEFAULT_LIMITS
    max_catch_up_fires: int | None = 1
    create_seed: Callable[[], str] | None = None
    """Replaces the random `Origin.seed` of new instances, in a simulation."""
    model_schemas: dict[tuple[str, str], ModelSchema] = field(default_factory=dict)
    """By definition ID and version, the input models that this process has deployed. A stored definition has none."""

    @property
    def has_custom_evaluator(self) -> bool:
        return type(self.evaluator) is not JsonLogicEvaluator

    def list_capabilities(self) -> frozenset[str]:
        """Return what the application has registered. The keys are copied, because another thread may add one."""
        handlers = [self.handlers[name] for name in list(self.handlers)] if isinstance(self.handlers, Mapping) else []
        node_types = [handler.node_type for handler in handlers if not handler.__module__.startswith("towpath.nodes.")]
        evaluator = [CUSTOM_EVALUATOR] if self.has_custom_evaluator else []
        return frozenset([*map(name_effect, list(self.effects)), *map(name_node_type, node_types), *evaluator])


@dataclass(slots=True, eq=False)
class PlanEdge:
    model: WorkflowEdge
    id: str
    action: str | None
    destination_id: str
    condition: Rule | None
    restarts_loops: frozenset[str] = frozenset()
    """The IDs of the splits whose loop this edge enters from outside, which resets the loop's count."""


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class PlanNode[Config = Any, Prepared = Any]:
    """A compiled node, as its `NodeHandler` receives it.

    Attributes:
        id: The node's ID.
        config: The node's `config`, converted to the handler's `config_type`.
        prepared: The result of the handler's `prepare`.
        edges: The outgoing edges, in the order of the definition.
    """

    id: str
    config: Config
    prepared: Prepared = field(init=False)
    edges: list[PlanEdge] = field(default_factory=list)
    source_id: str
    """The ID of the node in the definition. It differs from `id` if lowering generated this node."""
    model: WorkflowNode
    handler: BoundHandler
    boundary_events: list[PlanNode] = field(default_factory=list)
    start_events: list[PlanNode] = field(default_factory=list)
    """Of a SCOPE or a top-level START: the start events of the event subprocesses in the scope that it opens."""
    completion_hooks: list[Callable[[Any, Token], None]] = field(default_factory=list)
    """Called with the `Step` and the token on completion, but not on cancellation. They must not raise."""
    effects: list[Assignments]
    inputs: Assignments | None
    result_variable: str | None
    map_result: ResultMapper | None
    merges_result: bool
    """Without a `result_variable`, each member of an object result becomes a variable."""
    stores_result: bool
    """Whether a result can change any variable."""
    propagates_to_caller: bool
    """An error or escalation that the instance does not catch continues in the calling instance."""
    splits_candidate_groups: bool
    """A computed `candidateGroups` string is a comma-separated list, as in Camunda."""
    loop_back_edge_id: str | None
    """Of a split that closes a loop: the edge that starts the next iteration."""
    has_paired_join: bool
    """Of a split: whether a discriminator, or an inclusive join that is not written as its pair, waits for it."""
    paired_split_id: str | None
    """Of a paired join or a discriminator: the split whose branches it joins."""
    max_loop_iterations: int | None
    interrupts: bool
    """Of a subscription: it cancels its activity, or the other tokens of its scope, when it fires."""
    throws: bool
    """Of a message or signal event: it sends instead of waiting."""
    inner_start_id: str | None = None
    """Of a SCOPE: the START node inside it."""

    def build_updates(self, result: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables that a result or payload changes."""
        if self.result_variable:
            updates = {self.result_variable: result}
        else:
            updates = result if self.merges_result and isinstance(result, dict) else {}
        return self.map_result(result, updates, variables) if self.map_result else updates

    def edge_for(self, action: str | None) -> PlanEdge:
        """Return the outgoing edge with `action`, or the first edge if `action` is None.

        Raises:
            Fault: There is no such edge.
        """
        for edge in self.edges:
            if action is None or edge.action == action:
                return edge
        raise Fault(f"node {self.id!r} has no edge with action {action!r}", EngineFaultType.INVARIANT_VIOLATION)


@dataclass(eq=False, repr=False)
class Plan:
    """A compiled definition. Create one with `towpath.compiler.compile_definition`."""

    definition: WorkflowDefinition
    execution_config: ExecutionConfig
    compile: Callable[[Any], Rule] = field(init=False)
    """Compiles JSONLogic to a function of the variables, with the definition's handling of absent variables."""
    nodes: dict[str, PlanNode] = field(default_factory=dict)
    start_nodes: list[StartNode] = field(default_factory=list)
    """The START nodes that are in no SCOPE."""
    input: InputContract | None = None
    """The declared start variables."""
    max_transitions: int = 0
    """The `Step.transition_count` above which a token is in an endless loop."""
    has_message_subscriptions: bool = False
    step_factory: Callable[..., Any] | None = None
    """Replaces the constructor of `Step`, in a definition that has labels."""
    child_definition_ids: set[str] = field(default_factory=set)
    """The definitions whose current version a step may need. Handlers add to it in `prepare`."""
    required_capabilities: frozenset[str] = frozenset()
    missing_capabilities: frozenset[str] = frozenset()
    """Those that this process lacked at compilation. The engine steps no instance of a plan that has any."""

    def build_capability_error(self, instance_id: str) -> MissingCapability:
        return MissingCapability(self.definition.id, instance_id, self.required_capabilities, self.missing_capabilities)

    def compile_value(self, value: Any) -> Rule:
        """Compile a config field that holds either a constant or a JSONLogic object."""
        return self.compile(value) if isinstance(value, dict) else lambda _: value

    def resolve_start_node_id(self, requested_id: str | None) -> str:
        """Return `requested_id` if it is a start node. For None, return the only manual start, or the only start."""
        if requested_id is None:
            manual_starts = [node for node in self.start_nodes if node.config.trigger_type is TriggerType.MANUAL]
            if len(candidates := manual_starts or self.start_nodes) == 1:
                return candidates[0].id
            cause = f"definition {self.definition.id!r} has several starts; name one"
        elif any(node.id == requested_id for node in self.start_nodes):
            return requested_id
        else:
            cause = f"{requested_id!r} is not a START node of definition {self.definition.id!r}; its starts are"
        raise InvalidValue(f"{cause}: {', '.join(repr(node.id) for node in self.start_nodes)}")
