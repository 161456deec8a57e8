"""Activity blocks (tasks, child instances and subprocesses), their boundary events, and event subprocesses."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, Unpack

from msgspec import Struct

from towpath._util.errors import InvalidValue
from towpath.blocks.arguments import (
    Duration,
    Fields,
    Labels,
    build_fields,
    build_rules,
    check_count,
    check_name,
    check_names,
    check_variable,
    get_registered_name,
)
from towpath.blocks.base import Block, Edge, GraphBuilder, NodeBlock, Path, Steps, build_identity, flatten_steps
from towpath.blocks.errors import build_type_error, locate_errors
from towpath.blocks.events import Event, build_error_event, build_timer_config, build_timer_event, split_event
from towpath.blocks.expressions import (
    Condition,
    Expr,
    build_condition,
    build_config_rule,
    build_value_rule,
    get_variable_path,
    var,
)
from towpath.model.definition import WorkflowDefinition
from towpath.model.nodes import NodeType
from towpath.validation import NodeRules
lazy from towpath.core.handlers import NodeHandler


class _BoundaryEvent(NamedTuple):
    event: Event
    path: Path
    interrupting: bool


@dataclass(frozen=True, eq=False)
class Action:
    """An outgoing edge of an activity, and the steps that follow it."""

    _edge: Fields
    _path: Path = ()


class Activity(NodeBlock):
    """A block that accepts boundary events. The next block follows each action and each interrupting event."""

    _type: str
    _config: Fields
    _actions: tuple[Action, ...] = (Action({}),)
    _boundary_events: tuple[_BoundaryEvent, ...] = ()

    @locate_errors
    def catch(self, code: str, /, *steps: Steps, into: str | None = None, **labels: Unpack[Labels]) -> Self:
        """Return a copy that runs `steps` instead if the activity fails with the error `code`.

        The code `"*"` matches every other code except `TASK_FAILED`. The variable `into` receives the error.
        """
        return self._attach((build_error_event("catch", code, into, labels), steps), interrupting=True)

    @locate_errors
    def deadline(self, after: Duration | Event, /, *steps: Steps) -> Self:
        """Return a copy that is cancelled `after` a duration or a `timer(...)`, and then runs `steps`."""
        return self._attach((_convert_to_event("deadline", after), steps), interrupting=True)

    @locate_errors
    def remind(self, after: Duration | Event, /, *steps: Steps) -> Self:
        """Return a copy that runs `steps` concurrently `after` a duration, or whenever a `timer(...)` fires."""
        return self._attach((_convert_to_event("remind", after), steps), interrupting=False)

    @locate_errors
    def on(self, event: Steps, /, *steps: Steps) -> Self:
        """Return a copy that runs `steps` concurrently on each `event`: a message, signal, timer or escalation."""
        return self._attach((event, steps), interrupting=False)

    @locate_errors
    def interrupt_on(self, event: Steps, /, *steps: Steps) -> Self:
        """Return a copy that `event` (a message, signal, timer, error or escalation) cancels, to run `steps`."""
        return self._attach((event, steps), interrupting=True)

    def _attach(self, steps: Steps, *, interrupting: bool) -> Self:
        event, path = split_event(steps, interrupting=interrupting)
        if event._type in ("ERROR", "ESCALATION") and self._type in ("STATE", "WAIT"):
            raise InvalidValue(f"it would never fire, because {self.origin} raises no {event._type.lower()}")
        return replace(self, _boundary_events=(*self._boundary_events, _BoundaryEvent(event, path, interrupting)))

    def _add_alternative(self, setting: str, name: str, steps: Steps) -> Self:
        """Return a copy with a second action, `name`, which the config field `setting` selects."""
        if setting in self._config:
            raise InvalidValue(f"{self.origin} has one already")
        actions = (*self._actions, Action({"action": name}, flatten_steps(steps)))
        return replace(self, _config=self._config | {setting: name}, _actions=actions)

    def _add_node(self, graph: GraphBuilder, edge: Edge) -> str:
        node = {"nodeType": self._type, "config": self._config, **graph.build_result_mapping(self._config)}
        return graph.add_node(self, node, edge)

    def _emit(self, graph: GraphBuilder, edge: Edge) -> Edge | None:
        activity_id = self._add_node(graph, edge)
        paths = [
            graph.add_blocks(action._path, graph.open_edge(activity_id, **action._edge)) for action in self._actions
        ]
        caught: set[str | None] = set()
        for event, path, interrupting in self._boundary_events:
            if (code := event._config.get("errorCode")) and code in caught:
                raise event._build_error(f"would never fire, because {self.origin} catches that code already.")
            caught.add(code)
            node = {**event._build_node(graph), "attachedToNodeID": activity_id, "cancelActivity": interrupting}
            event_id = graph.add_node(event, node, stem=f"{activity_id}:{event._stem}")
            if interrupting:
                paths.append(graph.add_blocks(path, graph.open_edge(event_id)))
            else:
                with graph.enclose("non-interrupting branch", event, event_id):
                    graph.add_end(event, f"{event_id}:end", graph.add_blocks(path, graph.open_edge(event_id)))
        return graph.merge(self, activity_id, paths)


class ExternalWait(Activity):
    @locate_errors
    def timeout(self, after: Duration, /, *steps: Steps) -> Self:
        """Return a copy that stops waiting `after` a duration, and then runs `steps`."""
        timed = self._add_alternative("onTimeout", "timed_out", steps)
        return replace(timed, _config=timed._config | {"timeout": build_timer_config(after)["timerDuration"]})


class _Custom(Activity):
    _rules: NodeRules | None

    def _add_node(self, graph: GraphBuilder, edge: Edge) -> str:
        graph.node_types[self._type] = self._rules or graph.node_types.get(self._type)
        return super()._add_node(graph, edge)


@locate_errors
def task(
    handler: str | Callable[..., Any],
    /,
    *,
    into: str | None = None,
    payload: Iterable[str] | None = None,
    **labels: Unpack[Labels],
) -> Activity:
    """Run a task.

    Args:
        handler: The task type, or a function that is registered with `app.task`.
        into: The variable that receives the result. By default the result is discarded.
        payload: The variables passed to the handler. By default it receives all.
    """
    task_type = get_registered_name(handler, "task_type", "the task type")
    config = build_fields(
        taskType=task_type, payloadVariables=check_names(payload, "payload"), resultVariable=check_variable(into)
    )
    return Activity(**build_identity("task", task_type, labels), _type="TASK", _config=config)


@locate_errors
def action(called: str, /, *steps: Steps, guard: Condition | None = None, name: str | None = None) -> Action:
    """Define an action of `human` or `custom`.

    Args:
        called: The name by which the action is taken.
        *steps: The steps that run after the action.
        guard: A condition that must be true, or else the action is rejected.
        name: A display name.
    """
    edge = build_fields(action=check_name(called, "the action"), name=name)
    return Action(
        edge if guard is None else edge | {"condition": build_condition(guard, "guard")}, flatten_steps(steps)
    )


@locate_errors
def human(
    called: str,
    /,
    *actions: Action | str,
    assignee: str | Expr | None = None,
    groups: Iterable[str] | Expr | None = None,
    into: str | None = None,
    **labels: Unpack[Labels],
) -> Activity:
    """Wait until a user takes an action.

    Args:
        called: The name of the user task, from which its id derives.
        *actions: Action names or `action(...)` values. The default is `complete`.
        assignee: The user who may act.
        groups: The groups whose members may act.
        into: The variable that receives the action's data.
    """
    config = build_fields(
        assignee=build_config_rule(assignee),
        candidateGroups=groups.rule if isinstance(groups, Expr) else check_names(groups, "groups"),
        resultVariable=check_variable(into),
    )
    identity = build_identity("human", check_name(called, "the name"), labels)
    return Activity(**identity, _type="STATE", _config=config, _actions=_check_actions(actions or ("complete",)))


@locate_errors
def wait(called: str, /, *, into: str | None = None, **labels: Unpack[Labels]) -> ExternalWait:
    """Wait at a node named `called` for a callback from another system. The variable `into` receives its payload."""
    identity = build_identity("wait", check_name(called, "the name"), labels)
    config = build_fields(resultVariable=check_variable(into))
    return ExternalWait(**identity, _type="WAIT", _config=config, _actions=(Action({"action": "resolved"}),))


@locate_errors
def custom(
    node_type: str | type[NodeHandler],
    /,
    *actions: Action | str,
    config: Mapping[str, Any] | Struct | None = None,
    **labels: Unpack[Labels],
) -> Activity:
    """Add a node of a custom type.

    Args:
        node_type: The handler class, which validates the node now, or its type name, which is checked on deployment.
        *actions: Action names or `action(...)` values, one for each outgoing edge.
        config: The node's settings.
    """
    is_class = isinstance(node_type, type) and hasattr(node_type, "node_type")
    rules = node_type() if is_class and isinstance(node_type, type) else None
    type_name = check_name(rules.node_type if rules else node_type, "the node type").upper()
    if type_name in NodeType.__members__ or "/" in type_name:
        raise InvalidValue(f"{type_name} is a built-in type or has a slash. Use the block for it, or another name")
    if not isinstance(settings := build_fields(config=config).get("config", {}), dict):
        raise build_type_error("config", "a mapping or a struct", config)
    identity = build_identity("custom", type_name, labels, type_name.lower())
    return _Custom(
        **identity, _type=type_name, _config=settings, _actions=_check_actions(actions) or (Action({}),), _rules=rules
    )


def _convert_to_event(call: str, after: Duration | Event) -> Event:
    return after if isinstance(after, Event) else build_timer_event(call, build_timer_config(after), None, {})


def _check_actions(items: Iterable[Action | str]) -> tuple[Action, ...]:
    actions: dict[str, Action] = {}
    for item in items:
        checked = action(item) if isinstance(item, str) else item
        if not isinstance(checked, Action):
            raise build_type_error("each action", "action(...) or a name", checked)
        if (name := checked._edge["action"]) in actions:
            raise InvalidValue(f"it has the action {name!r} twice")
        actions[name] = checked
    return tuple(actions.values())


@dataclass(frozen=True, eq=False)
class Child:
    """The specification of a child instance for `children`."""

    _spec: Fields


class Children(Activity):
    @locate_errors
    def on_unmet(self, *steps: Steps) -> Self:
        """Return a copy that runs `steps`, instead of opening an incident, if too few children can still succeed."""
        return self._add_alternative("onUnmet", "unmet", steps)


class _Subprocess(Activity):
    _body: Path

    def _add_node(self, graph: GraphBuilder, edge: Edge) -> str:
        scope_id = graph.add_node(self, {"nodeType": "SCOPE", **self._config}, edge)
        with graph.enclose("subprocess", self, scope_id):
            start_id = graph.add_auxiliary_node(self, f"{scope_id}:start", {"nodeType": "START"})
            add_scope_body(graph, self, self._body, graph.open_edge(start_id))
        return scope_id


class EventSubprocess(NodeBlock):
    _event: Event
    _body: Path
    _interrupting: bool

    def _emit(self, graph: GraphBuilder, edge: Edge) -> None:
        raise self._build_error("must be a direct argument of workflow(...), subprocess(...) or on_event(...).")

    def _emit_scope(self, graph: GraphBuilder) -> None:
        scope_id = graph.add_node(self, {"nodeType": "SCOPE", "triggeredByEvent": True})
        if self._interrupting and graph.scope in graph.final_scopes:
            graph.final_scopes.add(scope_id)
        event = self._event
        config = {"triggerType": event._type, "interrupting": self._interrupting, **event._config}
        start = {"nodeType": "START", "config": config}
        if "mapping" in (event_node := event._build_node(graph)):
            start["mapping"] = event_node["mapping"]
        with graph.enclose("subprocess", self, scope_id):
            start_id = graph.add_node(event, start, stem=f"{scope_id}:start")
            add_scope_body(graph, self, self._body, graph.open_edge(start_id))


def add_scope_body(
    graph: GraphBuilder, owner: Block, body: Path, edge: Edge | None, after: Block | None = None
) -> None:
    """Add the steps of `body` after `edge`, then an END, and then the event subprocesses of `body`."""
    steps = (block for block in body if not isinstance(block, EventSubprocess))
    graph.add_end(owner, f"{graph.scope}:end" if graph.scope else "end", graph.add_blocks(steps, edge, after))
    for block in body:
        if isinstance(block, EventSubprocess):
            with graph.nest(block):
                block._emit_scope(graph)


@locate_errors
def child(
    definition: str | WorkflowDefinition,
    /,
    *,
    inputs: Mapping[str, str | Expr] | Iterable[str] | None = None,
    inherit: bool = False,
    inherit_business_key: bool = False,
    for_each: str | Expr | None = None,
    item: str | None = None,
    output: str | Expr | None = None,
    start_at: str | None = None,
    draft: bool = False,
    labels: Mapping[str, object] | None = None,
) -> Child:
    """Specify a child instance for `children`.

    Args:
        definition: The definition to start, or its id.
        inputs: The names of the variables to copy, or a mapping of the child's variables to paths in the parent.
        inherit: Whether to copy all variables of the parent. `inputs` take precedence.
        inherit_business_key: Whether messages can address the child by the parent's business key.
        for_each: A list variable. One child starts for each item, which it receives in the variable `item`.
        output: The child's variable that is its result. The default is its whole context. If the variable is absent,
            a `var(...)` is a fault in the child, and a name gives null.
        start_at: The id of the START to use.
        draft: Whether the child stays in the DRAFT state.
        labels: Labels to add to the inherited ones. An expression reads the parent's variables and the item.
    """
    paths = inputs if isinstance(inputs, Mapping) else {name: name for name in check_names(inputs, "inputs") or ()}
    if item is not None and for_each is None:
        raise InvalidValue("item= needs for_each=")
    definition_id = definition.id if isinstance(definition, WorkflowDefinition) else definition
    spec = build_fields(
        definitionID=check_name(definition_id, "the definition's id"),
        startNodeID=start_at,
        formMap={name: get_variable_path(path, f"input {name!r}") for name, path in paths.items()} or None,
        inherit=inherit,
        inheritBusinessKey=inherit_business_key,
        autoSubmit=not draft,
        forEach=None if for_each is None else get_variable_path(for_each, "for_each"),
        itemVariable=check_variable(item, "item"),
        output=None if output is None else get_variable_path(output, "output"),
        requireOutput=isinstance(output, Expr) or None,
        labels=build_rules(labels, "labels") or None,
    )
    return Child(spec)


@locate_errors
def children(
    *started: Child | str | WorkflowDefinition,
    join: Literal["all", "any", "none", "settled"] | int = "all",
    max_parallel: int | None = None,
    cancel_remaining: bool = False,
    into: str | None = None,
    **labels: Unpack[Labels],
) -> Children:
    """Start child instances and wait for them.

    Args:
        *started: `child(...)` values, definitions or definition ids.
        join: Which children to wait for, or the required number of successes.
        max_parallel: The maximum number of children that run concurrently.
        cancel_remaining: Whether to cancel the unfinished children when `join` is met.
        into: The variable that receives the list of results.
    """
    specs = [(entry if isinstance(entry, Child) else child(entry))._spec for entry in started]
    if not specs:
        raise InvalidValue("it needs a child to start")
    config = {"children": specs} | build_fields(
        join=join,
        maxParallel=check_count(max_parallel, "max_parallel"),
        cancelRemaining=cancel_remaining,
        resultVariable=check_variable(into),
    )
    identity = build_identity("children", specs[0]["definitionID"], labels)
    return Children(**identity, _type="SUBPROCESS", _config=config, _actions=(Action({"action": "met"}),))


@locate_errors
def subprocess(
    called: str,
    /,
    *steps: Steps,
    inputs: Mapping[str, object] | None = None,
    outputs: Mapping[str, object] | None = None,
    for_each: str | Expr | list[object] | None = None,
    count: int | Expr | None = None,
    item: str | None = None,
    index: str | None = None,
    sequential: bool = False,
    until: Condition | None = None,
    output: str | Expr | None = None,
    into: str | None = None,
    **labels: Unpack[Labels],
) -> Activity:
    """Run steps as an embedded subprocess, once or as a multi-instance activity.

    Args:
        called: The name of the subprocess, from which its id derives.
        *steps: The steps, which run in sequence, and any `on_event` blocks.
        inputs: Local variables that only the steps can read.
        outputs: Variables to compute when the steps have ended.
        for_each: A list. One iteration runs for each item, which is in the local variable `item`.
        count: The number of iterations, as an alternative to `for_each`.
        index: The local variable for the zero-based index of the iteration.
        sequential: Whether to run one iteration at a time.
        until: A condition, tested after each iteration, that cancels the remaining ones.
        output: The result of each iteration. The variable `into` receives the list of these.
    """
    if not isinstance(called, str):
        raise build_type_error("the first argument", "a name for the subprocess", called)
    multi_instance = build_fields(
        forEach=_build_collection_rule(for_each),
        count=build_config_rule(count),
        itemVariable=check_variable("item" if item is None and for_each is not None else item, "item"),
        indexVariable=check_variable(index, "index"),
        sequential=sequential or None,
        until=None if until is None else build_condition(until, "until"),
        output=build_config_rule(var(output)) if isinstance(output, str) else build_value_rule(output),
        resultVariable=check_variable(into),
    )
    if multi_instance and (for_each is None) == (count is None):
        raise InvalidValue("a multi-instance subprocess needs exactly one of for_each= and count=")
    if (output is None) != (into is None):
        raise InvalidValue("output= and into= go together")
    mapping = build_fields(inputs=build_rules(inputs, "inputs"), outputs=build_rules(outputs, "outputs"))
    config = build_fields(mapping=mapping or None, multiInstance=multi_instance or None)
    identity = build_identity("subprocess", check_name(called, "the name"), labels)
    return _Subprocess(**identity, _type="SCOPE", _config=config, _body=flatten_steps(steps))


@locate_errors
def on_event(event: Steps, /, *steps: Steps, interrupting: bool = True, **labels: Unpack[Labels]) -> NodeBlock:
    """Run steps when an event occurs at any time during the enclosing `workflow` or `subprocess`.

    Args:
        event: A `message`, `signal`, `timer`, `error` or `escalation`.
        *steps: The steps of the event subprocess.
        interrupting: Whether the event cancels the rest of the enclosing scope. If not, `steps` run concurrently.
    """
    trigger, body = split_event((event, steps), interrupting=interrupting)
    identity = build_identity("on_event", trigger._stem, labels, "on", trigger._stem)
    return EventSubprocess(**identity, _event=trigger, _body=body, _interrupting=interrupting)


def _build_collection_rule(for_each: str | Expr | list[object] | None) -> object:
    rule = build_config_rule(var(for_each) if isinstance(for_each, str) else for_each)
    # `forEach` requires an operator, and `merge` of one list is that list.
    return {"merge": [rule]} if isinstance(rule, list) else rule
