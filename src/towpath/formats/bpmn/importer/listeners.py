"""Converts listeners to tasks that run as often, and see the same variables, as the listeners do in Camunda.

A script in a Camunda 7 mapping is treated as a listener for the event `input` or `output`.
"""

from copy import deepcopy
from typing import NamedTuple

from towpath._util.text import abbreviate
from towpath.diagram.notation import ACTIVITIES, CATCH
from towpath.formats.bpmn.importer.activities import (
    find_variables,
    list_parameter_names,
    list_parameters,
    read_listener,
)
from towpath.formats.bpmn.importer.graph import ProcessGraph
from towpath.formats.bpmn.importer.reader import Fields, ProcessReader, add_mapping, isolate_result
from towpath.formats.bpmn.importer.xml_elements import XmlElement

_START_EVENTS, _END_EVENTS = ("input", "start", "create", "creating"), ("complete", "completing", "end", "output")
"""The listener events before and after an element, in the order in which they occur."""
_SIDES = ("input", "output")
_RESULT_VARIABLE = "bpmn_locals"
_ADVICE = "Move its code into a service task."


class _Listener(NamedTuple):
    element: XmlElement
    event: str
    name: str
    task: Fields

    @property
    def is_zeebe(self) -> bool:
        return self.element.tag.startswith("zeebe:")

    @property
    def has_local_result(self) -> bool:
        """Zeebe makes the result of a start listener local to its element."""
        return self.is_zeebe and self.event == "start"


def add_node_listeners(
    reader: ProcessReader, graph: ProcessGraph, elements: dict[str, XmlElement], flows: dict[str, XmlElement]
) -> None:
    checker = _ListenerChecker(graph, elements)
    listeners_by_node = {}
    for key, element in elements.items():
        listeners_by_node[key] = _read_scripts(reader, element, graph.nodes[key]) + _read_listeners(reader, element)
        listeners_by_node[key].sort(key=lambda item: (*_START_EVENTS, *_END_EVENTS).index(item.event))
    # Check all listeners first, because the checks need the unmodified graph.
    for key, listeners in listeners_by_node.items():
        for listener in listeners:
            if reason := checker.find_rejection_reason(key, listener):
                reader.reject(listener.element, f"has a listener for {listener.event!r}, but {reason}. {_ADVICE}")
    listeners_by_edge = {key: _read_listeners(reader, flow) for key, flow in flows.items()}
    for key, listeners in listeners_by_node.items():
        node = graph.nodes[key]
        if listeners and _needs_scope(graph, key, elements[key]) and _can_have_scope(node, elements[key], listeners[0]):
            _move_into_scope(graph, key, elements[key])
        is_first = elements[key].tag in ("startEvent", "boundaryEvent")
        before = [
            item for item in listeners if not is_first and (item.event in _START_EVENTS or node["nodeType"] == "END")
        ]
        after = listeners[len(before) :]
        for item in before:
            if item.has_local_result and _can_have_locals(node, elements[key]):
                _insert_with_local_result(graph, key, item)
            else:
                graph.insert_before(key, item.name, item.task)
        for item in listeners:
            if item.has_local_result and not _can_have_locals(node, elements[key]):
                isolate_result(item.task)  # A listener whose result is read has been rejected.
        if elements[key].tag == "exclusiveGateway":
            # An end listener of an exclusive gateway runs after the conditions are evaluated.
            for edge in graph.outgoing[key]:
                copies = [item._replace(name=f"{edge['id']}.{item.name}", task=deepcopy(item.task)) for item in after]
                listeners_by_edge[edge["id"]] = copies + listeners_by_edge.get(edge["id"], [])
        else:
            for item in reversed(after):
                graph.insert_after(key, item.name, item.task)
    for edge in list(graph.edges):
        for item in reversed(listeners_by_edge.get(edge["id"], [])):
            if graph.nodes.get(edge["sourceNodeID"], {}).get("gatewayType") == "EVENT":
                reader.reject(item.element, f"has a listener, but leaves an event-based gateway. {_ADVICE}")
            elif edge["sourceNodeID"] in graph.nodes:
                graph.insert_on(edge, item.name, item.task)


def add_process_listeners(reader: ProcessReader, graph: ProcessGraph) -> None:
    listeners = _read_listeners(reader, reader.process)
    end_listeners, starts = [item for item in listeners if item.event == "end"], graph.list_starts()
    # Camunda subscribes event subprocesses only after the start listeners, so they need a SCOPE that follows those.
    has_event_subprocess = any(graph.nodes[key].get("triggeredByEvent") for key in graph.members[None])
    if end_listeners or (listeners and has_event_subprocess):
        first = (end_listeners or listeners)[0]
        if len(starts) != 1:
            reader.reject(
                first.element, f"has a listener for {first.event!r}, but not exactly one start event. {_ADVICE}"
            )
        elif end_listeners and not first.is_zeebe and any(map(_is_error_end, graph.nodes.values())):
            reader.reject(first.element, f"has a listener for 'end', which would miss an error end event. {_ADVICE}")
        else:
            scope_id = graph.wrap_process(f"{reader.decode_id(reader.process.id)}.whole")
            for item in reversed(end_listeners):
                graph.insert_after(scope_id, item.name, item.task)
    for start in starts:
        for item in reversed([item for item in listeners if item.event == "start"]):
            graph.insert_after(start, f"{start}.{item.name}" if starts[1:] else item.name, deepcopy(item.task))


def _read_listeners(reader: ProcessReader, owner: XmlElement) -> list[_Listener]:
    elements = owner.read_all("camunda:executionListener", "camunda:taskListener")
    for container in owner.read_all("zeebe:executionListeners", "zeebe:taskListeners"):
        elements += container.read_all(container.tag.removesuffix("s"))
    listeners = []
    for number, element in enumerate(elements, 1):
        event, is_task_listener = element.get("event") or element.get("eventType"), "taskListener" in element.tag
        supported_events: tuple[str, ...] = ("start", "end")
        if is_task_listener:
            supported_events = ("create", "creating", "complete", "completing") if owner.tag == "userTask" else ()
        elif owner.tag == "sequenceFlow":
            event, supported_events = "take", ("take",)  # Camunda ignores the event attribute on a sequence flow.
        name = f"{reader.decode_id(owner.id)}.listener{number}"
        if event not in supported_events:
            text = f"has a listener for {abbreviate(event)}, which is not a supported event. {_ADVICE}"
            reader.reject_subtree(element, text)
            continue
        task = read_listener(reader, element, name, event)
        listeners.append(_Listener(element, event, name, task))
        if is_task_listener:
            limits = "cannot assign, change or deny the user task"
            reader.warn(
                element, f"has a task listener, which becomes the task {abbreviate(name)}. Its handler {limits}."
            )
    return listeners


def _read_scripts(reader: ProcessReader, owner: XmlElement, node: Fields) -> list[_Listener]:
    scripts = []
    for side in _SIDES if owner.tag in ACTIVITIES else ():
        rules, computed, has_expression = node.get("mapping", {}).get(f"{side}s") or {}, set[str](), False
        for element in list_parameters(owner, side):
            name = element.get("name")
            if name not in rules or not element.find_all("camunda:script"):
                has_expression = True
                if side == "input" and computed.intersection(find_variables(rules.get(name))):
                    reader.reject(
                        element,
                        f"computes the input {abbreviate(name)} from a script's result. Use one script for both.",
                    )
                continue
            if side == "input":
                rules[name] = {"var": name}  # This makes the variable local, and the script still sees its value.
            elif has_expression or name in list_parameter_names(owner, "input"):
                reader.reject(
                    element, f"has a script for the output {abbreviate(name)}. Put it first, with a unique name."
                )
            else:
                del rules[name]
            computed.add(name)
            key = f"{reader.decode_id(owner.id)}.{side}{len(computed)}"
            task = read_listener(reader, element, key, side)
            task["name"], task["config"]["resultVariable"] = f"{side} {name}", name
            scripts.append(_Listener(element, side, key, task))
    return scripts


def _needs_scope(graph: ProcessGraph, key: str, element: XmlElement) -> bool:
    """Camunda 7 runs a listener in each iteration, between the mappings, and inside error boundary events."""
    catches = any(item.get("eventType") == "ERROR" for item in graph.boundary_events[key])
    return catches or "multiInstance" in graph.nodes[key] or any(list_parameter_names(element, side) for side in _SIDES)


def _can_have_scope(node: Fields, element: XmlElement, listener: _Listener) -> bool:
    """Return whether a SCOPE can take over the mappings. It cannot if a map input was flattened for the handler."""
    inputs = node.get("mapping", {}).get("inputs") or ()
    has_all_inputs = set(list_parameter_names(element, "input")).issubset(inputs)
    return not listener.is_zeebe and element.tag in ACTIVITIES and has_all_inputs


def _move_into_scope(graph: ProcessGraph, key: str, element: XmlElement) -> None:
    node, scope = graph.nodes[key], graph.wrap_activity(key)
    if "multiInstance" in node:
        scope["multiInstance"] = node.pop("multiInstance")
    for side in _SIDES:
        rules = node.get("mapping", {}).get(f"{side}s") or {}
        for name in filter(rules.__contains__, list_parameter_names(element, side)):
            add_mapping(scope, f"{side}s", name, rules.pop(name))
    if mapping := {field: value for field, value in node.pop("mapping", {}).items() if value}:
        node["mapping"] = mapping


def _can_have_locals(node: Fields, element: XmlElement) -> bool:
    return node["nodeType"] not in ("START", "END", "GATEWAY") and element.tag != "boundaryEvent"


def _insert_with_local_result(graph: ProcessGraph, key: str, listener: _Listener) -> None:
    """An outer SCOPE holds the listener's result, and an inner one unpacks it into the element's local variables."""
    if key not in graph.wrapper_ids:
        add_mapping(graph.wrap_activity(key), "inputs", _RESULT_VARIABLE, None)
    listener.task["config"]["resultVariable"] = _RESULT_VARIABLE
    graph.insert_before(key, listener.name, listener.task)
    scope = graph.wrap_activity(key)
    add_mapping(scope, "inputs", "*", {"var": _RESULT_VARIABLE})
    # An output mapping must propagate even if its target has the name of a local variable.
    for target in graph.nodes[key].get("mapping", {}).get("outputs") or ():
        add_mapping(scope, "outputs", target, {"var": target})


def _reads_variables(config: Fields) -> bool:
    return "correlationKey" in config or any(isinstance(value, dict) for value in config.values())


def _is_error_end(node: Fields) -> bool:
    return node["nodeType"] == "END" and "errorCode" in node.get("config", {})


class _ListenerChecker:
    def __init__(self, graph: ProcessGraph, elements: dict[str, XmlElement]) -> None:
        self.graph, self.elements = graph, elements
        self.interrupted: set[str | None] = set()
        """The IDs of the activities that can be interrupted. `None` stands for the process."""
        for key, node in graph.nodes.items():
            if "attachedToNodeID" in node and node.get("cancelActivity", True):
                self.interrupted.add(node["attachedToNodeID"])
            elif elements[key].starts_event_subprocess and node.get("config", {}).get("interrupting", True):
                self.interrupted.add(graph.get_parent(graph.get_parent(key) or key))
            elif _is_error_end(node):
                self.interrupted.add(None)
            elif node["nodeType"] == "END" and node.get("config", {}).get("terminate"):
                self.interrupted.add(graph.get_parent(key))

    def find_rejection_reason(self, key: str, listener: _Listener) -> str:
        """Return why a task next to the node would behave differently from `listener`, or "" if it would not."""
        graph, element, node = self.graph, self.elements[key], self.graph.nodes[key]
        is_before, outgoing = listener.event in _START_EVENTS, graph.outgoing[key]
        mapped = {item.tag for io in element.find_all("camunda:inputOutput", "zeebe:ioMapping") for item in io.children}
        sources = (graph.nodes.get(edge["sourceNodeID"], {}) for edge in graph.incoming[key])
        if element.is_event_subprocess or element.find_all("linkEventDefinition"):
            return "no flow passes through it"
        if not _can_have_scope(node, element, listener):
            if "multiInstance" in node:
                return "is multi-instance"
            if mapped & {"camunda:inputParameter", "zeebe:input"}:
                return "a separate task would not see its inputs"
            if not is_before and "camunda:outputParameter" in mapped:
                return "its outputs would be computed too early"
        if listener.has_local_result:
            if any(_reads_variables(boundary_event.get("config", {})) for boundary_event in graph.boundary_events[key]):
                return "a boundary event that reads variables would not see its result"
            containers = element.find_all("zeebe:executionListeners")
            has_readers = node.get("effects") or sum(len(container.children) for container in containers) > 1
            if not _can_have_locals(node, element) and (has_readers or any("condition" in edge for edge in outgoing)):
                return "its result cannot be local to this kind of element"
        if is_before and any(source.get("gatewayType") == "EVENT" for source in sources):
            return "follows an event-based gateway"
        if element.tag in ("parallelGateway", "inclusiveGateway", "eventBasedGateway"):
            if len(graph.incoming[key] if is_before else outgoing) > 1:
                return "joins flows" if is_before else "splits the flow"
        elif not is_before and not listener.is_zeebe and listener.event == "end":
            if element.tag != "exclusiveGateway" and any("condition" in edge for edge in outgoing):
                return "its flows are chosen before the listener runs"
            if element.tag in (*ACTIVITIES, CATCH) and self._may_be_interrupted(key):
                return "can be interrupted, and Camunda 7 then runs the listener too"
        return ""

    def _may_be_interrupted(self, key: str | None) -> bool:
        while key not in self.interrupted:
            if key is None:
                return False
            key = self.graph.get_parent(key)
        return True
