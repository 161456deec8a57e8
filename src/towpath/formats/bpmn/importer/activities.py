"""Reads the configuration of tasks, user tasks and call activities, and their mappings and multi-instance settings."""

import re
from collections.abc import Iterator
from typing import Any

from towpath._util.labels import BUSINESS_KEY_LABEL
from towpath._util.text import abbreviate
from towpath.formats.bpmn.importer.reader import (
    Fields,
    ProcessReader,
    add_mapping,
    has_juel,
    isolate_result,
    store_metadata,
)
from towpath.formats.bpmn.importer.xml_elements import XmlElement
from towpath.model.base import find_read_paths

_BEAN = re.compile(r"[$#]\{\s*(?!(?:true|false|null|execution)\b)([\w.]+)\s*(?:\(.*\)\s*)?\}", re.DOTALL)
_PERFORMER = re.compile(r"(user|group)\((.*)\)")
_IMPLEMENTATION_ATTRIBUTES = (
    "camunda:class",
    "camunda:delegateExpression",
    "camunda:expression",
    "camunda:topic",
    "camunda:type",
)
_INPUT_ATTRIBUTES = (
    "scriptFormat",
    "camunda:resource",
    "camunda:decisionRef",
    "camunda:decisionRefBinding",
    "camunda:decisionRefVersion",
    "camunda:decisionRefVersionTag",
    "camunda:decisionRefTenantId",
    "camunda:mapDecisionResult",
)
_USER_TASK_METADATA = ("formKey", "formRef", "dueDate", "followUpDate", "priority")


def is_implemented(*elements: XmlElement) -> bool:
    return any(
        element.find_all("zeebe:taskDefinition", "camunda:connector")
        or any(map(element.attributes.get, _IMPLEMENTATION_ATTRIBUTES))
        for element in elements
    )


def read_task(reader: ProcessReader, element: XmlElement, node: Fields, source: XmlElement) -> None:
    """Configure a TASK. `source` has the Camunda 7 attributes: it is `element` or its message definition."""
    config = node["config"]
    details = {name.removeprefix("camunda:"): value for name in _INPUT_ATTRIBUTES if (value := source.get(name))}
    task_type = _read_zeebe_type(reader, element, config, details) or _read_camunda_type(reader, source, node, details)
    if task_type or not (reader.was_exported(element) and "taskType" in config):
        config["taskType"] = task_type or reader.decode_id(element.id)
    if name := source.get("camunda:resultVariable") or source.get("camunda:resultVariableName"):
        config["resultVariable"] = name
    if script := element.read_text("script"):
        details["script"] = script
    if message := reader.find_declaration(source, "message"):
        for subscription in message.find_all("zeebe:subscription"):
            details["correlationKey"] = subscription.get("correlationKey")
        details["message"] = message.get("name")
    for field in source.read_all("camunda:field"):
        expression = field.get("expression") or field.read_text("camunda:expression")
        text = field.get("stringValue") or field.read_text("camunda:string")
        # Without the prefix, the input would shadow a variable and capture a result of the same name.
        add_mapping(
            node, "inputs", f"field_{field.get('name')}", reader.read_juel(field, expression) if expression else text
        )
    _add_inputs(node, "bpmn", details)
    _add_inputs(node, "header", _read_headers(element))
    if any(map(_read_headers(element).get, ("resultVariable", "resultExpression", "errorExpression"))):
        reader.warn(element, "has connector result or error headers, which are ignored. Apply them in the handler.")
    code_keys = [key for key in ("script", "resource", "expression", "decisionRef") if key in details]
    if code_keys:
        reader.warn(
            element, f"is not run as written. The handler of {config['taskType']!r} gets the input bpmn_{code_keys[0]}."
        )
    elif element.tag in ("task", "manualTask") and not reader.was_exported(element):
        reader.warn(element, f"waits for a handler of {config['taskType']!r}, but Camunda skips it. Register one.")


def read_listener(reader: ProcessReader, element: XmlElement, key: str, event: str) -> Fields:
    """Return the TASK node that runs the listener `element`."""
    node: Fields = {"nodeType": "TASK", "name": f"{event} listener", "config": {}}
    if element.tag.startswith("zeebe:"):
        node["config"]["taskType"] = (
            reader.require_constant(element, "listener's type", reader.read_feel(element, element.get("type"))) or key
        )
        _add_inputs(node, "header", _read_headers(element))
    else:
        # Rename the attributes to those of a service task, so that `read_task` can read them.
        element.id = key
        for name in ("class", "delegateExpression", "expression"):
            element.attributes[f"camunda:{name}"] = element.get(name)
        for script in element.find_all("camunda:script"):
            script.tag = "script"
            element.attributes |= {
                "scriptFormat": script.get("scriptFormat"),
                "camunda:resource": script.get("resource"),
            }
        read_task(reader, element, node, element)
    _add_inputs(node, "bpmn", {"event": event, "element": reader.decode_id(_find_listener_owner(element).id)})
    return node


def _find_listener_owner(listener: XmlElement) -> XmlElement:
    while ":" in listener.tag and listener.parent:
        listener = listener.parent
    return listener


def _add_inputs(node: Fields, prefix: str, values: Fields) -> None:
    for name, value in values.items():
        add_mapping(node, "inputs", f"{prefix}_{name}", value)


def _read_zeebe_type(reader: ProcessReader, element: XmlElement, config: Fields, details: Fields) -> str:
    for tag, attribute, key in (
        ("zeebe:calledDecision", "decisionId", "decisionRef"),
        ("zeebe:script", "expression", "script"),
    ):
        if child := element.read_first(tag):
            details[key] = child.get(attribute)
            details |= {name: value for name in ("bindingType", "versionTag") if (value := child.get(name))}
            config["resultVariable"] = child.get("resultVariable") or None
    definition = element.read_first("zeebe:taskDefinition")
    task_type = reader.read_feel(definition, definition.get("type")) if definition else ""
    return reader.require_constant(element, "task type", task_type)


def _read_headers(element: XmlElement) -> dict[str, str]:
    headers = [
        item for container in element.read_all("zeebe:taskHeaders") for item in container.read_all("zeebe:header")
    ]
    return {item.get("key"): item.get("value") for item in headers}


def _read_camunda_type(reader: ProcessReader, source: XmlElement, node: Fields, details: Fields) -> str:
    java_class, delegate, expression, topic, kind = map(source.get, _IMPLEMENTATION_ATTRIBUTES)
    if connector := source.read_first("camunda:connector"):
        read_mappings(reader, connector, node)
        isolate_result(node)
        return connector.read_text("camunda:connectorId")
    if topic or (kind and kind != "external"):
        return reader.require_constant(source, "topic", reader.read_juel(source, topic or kind))
    if java_class or not (text := delegate or expression):
        return java_class
    bean = _BEAN.fullmatch(text)
    if not (delegate and bean) or "(" in text:
        details["expression"] = text
    return bean[1] if bean else ""


def read_user_task(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    names = ("assignee", "candidateGroups", "candidateUsers")
    if zeebe := element.read_first("zeebe:assignmentDefinition"):
        assignee, groups, users = (reader.read_feel(zeebe, zeebe.get(name)) for name in names)
    else:
        assignee = reader.read_juel(
            element, element.get("camunda:assignee") or _read_performers(reader, element, "humanPerformer")
        )
        groups, users = (_read_name_list(reader, element, element.get(f"camunda:{name}")) for name in names[1:])
    groups, users = _convert_to_list(groups), _convert_to_list(users)
    for owner in filter(None, map(str.strip, _read_performers(reader, element, "potentialOwner").split(","))):
        match = _PERFORMER.fullmatch(owner)
        (users if match and match[1] == "user" else groups).append(
            reader.read_juel(element, match[2] if match else owner)
        )
    if not assignee and len(users) == 1 and isinstance(users[0], str):
        assignee = users.pop()
    if users:
        reader.warn(element, "has candidate users, which become the groups user:NAME. Give each user that group.")
    for user in users:
        prefixed_users = {"map": [{"merge": [user]}, {"cat": ["user:", {"var": ""}]}]}
        groups.append(f"user:{user}" if isinstance(user, str) else prefixed_users)
    if assignee:
        node["config"]["assignee"] = assignee
    if groups:
        node["config"]["candidateGroups"] = groups if all(isinstance(g, str) for g in groups) else {"merge": groups}
    metadata: Fields = {name: element.attributes.get(f"camunda:{name}") for name in _USER_TASK_METADATA}
    for child in element.find_all("zeebe:formDefinition", "zeebe:taskSchedule", "zeebe:priorityDefinition"):
        metadata |= child.attributes
    for name, value in (metadata | {"headers": _read_headers(element)}).items():
        if value:
            store_metadata(node, name, value)


def _read_performers(reader: ProcessReader, element: XmlElement, tag: str) -> str:
    names = []
    for owner in element.read_all(tag):
        if resource := reader.elements_by_id.get(owner.read_text("resourceRef").rpartition(":")[2]):
            names.append(resource.get("name") or resource.id)
        names += [item.read_text("formalExpression") for item in owner.read_all("resourceAssignmentExpression")]
    return ",".join(names)


def _read_name_list(reader: ProcessReader, element: XmlElement, text: str) -> list[Any]:
    """Split `text` at the commas that are outside JUEL expressions, and translate each entry."""
    entries = re.findall(r"(?:[$#]\{[^{}]*\}|[^,])+", text) if has_juel(text) else text.split(",")
    return [reader.read_juel(element, entry.strip()) for entry in entries if entry.strip()]


def _convert_to_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return value if isinstance(value, list) else [value]


_ZEEBE_COUNTS = {
    "numberOfInstances": {"var": "nrOfInstances"},
    "numberOfActiveInstances": {"var": "nrOfActiveInstances"},
    "numberOfCompletedInstances": {"var": "nrOfCompletedInstances"},
}

_PARENT_BUSINESS_KEY = re.compile(r"\s*[$#]\{\s*execution\.(processBusinessKey|getProcessBusinessKey\(\))\s*\}\s*")


def read_mappings(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    entries: list[tuple[XmlElement, list[str], Any]] = []
    for parent in element.read_all("zeebe:ioMapping"):
        for item in parent.read_all("zeebe:input", "zeebe:output"):
            source = item.get("source")
            entries.append((item, item.get("target").split("."), reader.read_feel(item, source) if source else None))
            if item.tag == "zeebe:output":
                isolate_result(node)
    for parent in element.read_all("camunda:inputOutput"):
        for item in parent.read_all("camunda:inputParameter", "camunda:outputParameter"):
            name, members = item.get("name"), item.read_first("camunda:map")
            members = members if members and members.children else None
            for entry in members.read_all("camunda:entry") if members else [item]:
                entries.append((item, [name, entry.get("key")] if members else [name], _read_parameter(reader, entry)))
    read_names = set(find_variables([rule for _, _, rule in entries]))
    for item, path, rule in entries:
        if item.tag == "zeebe:output":
            path = [".".join(path)]
        side, name, root_name = "inputs" if "input" in item.tag else "outputs", "_".join(path), abbreviate(path[0])
        if not name:
            reader.reject(item, "has a mapping to no variable. Name one.")
        elif name in (node.get("mapping", {}).get(side) or ()) and not reader.is_export:
            reader.reject(item, f"maps to {abbreviate(name)} twice. Keep one of them.")
        # JSONLogic cannot build an object, so one that only the handler reads is flattened into separate inputs.
        elif path[1:] and side == "inputs" and node["nodeType"] == "TASK" and path[0] not in read_names:
            reader.warn(item, f"builds the object {root_name}. Its handler gets the input {abbreviate(name)} instead.")
        elif path[1:]:
            reader.reject(item, f"builds the object {root_name}. Map to whole variables, or build it in a task.")
        add_mapping(node, side, name, rule)


def _read_parameter(reader: ProcessReader, element: XmlElement) -> Any:
    """Translate a Camunda 7 parameter value. The recursion is bounded by libxml2's limit on nesting depth."""
    parent = (
        element if element.tag in ("camunda:list", "camunda:map") else element.read_first("camunda:list", "camunda:map")
    )
    if parent is None:
        return reader.read_juel(element, element.text.strip()) if element.text.strip() else None
    if parent.tag == "camunda:list":
        return [
            _read_parameter(reader, item) for item in parent.read_all("camunda:value", "camunda:list", "camunda:map")
        ]
    reader.reject(
        parent, "has an empty or nested map, which JSONLogic cannot build. Make each entry a parameter of its own."
    )
    parent.children.clear()
    return None


def read_call(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    children = node["config"].get("children")
    child = children[0] if isinstance(children, list) and children and isinstance(children[0], dict) else {}
    called = element.get("calledElement")
    if zeebe := element.read_first("zeebe:calledElement"):
        called = reader.require_constant(element, "called process", reader.read_feel(zeebe, zeebe.get("processId")))
        if zeebe.get_boolean("propagateAllParentVariables", True):
            child["inherit"] = True
        else:
            multi_instance = node.get("multiInstance", {})
            local = [multi_instance.get("itemVariable"), *(node.get("mapping", {}).get("inputs") or ())]
            child["formMap"] = {name: name for name in local if isinstance(name, str)}
        if not zeebe.get_boolean("propagateAllChildVariables", True):
            isolate_result(node)
    else:
        called = reader.require_constant(element, "called process", reader.read_juel(element, called))
        if (target := reader.elements_by_id.get(called.rpartition(":")[2])) and target.tag.startswith("global"):
            reader.reject(element, "calls a global task. Draw that task in its place.")
        called = reader.decode_id(target.id if target and target.tag == "process" else called)
        if element.find_all("camunda:in", "camunda:out") or (
            reader.has_bpmn_rules and not reader.was_exported(element)
        ):
            _read_passed_variables(reader, element, node, child)
    for parent, name in ((element, "camunda:calledElementBinding"), (zeebe, "bindingType")):
        if parent and parent.attributes.get(name) == "deployment":
            reader.warn(
                element, f"has {name}={parent.get(name)!r}, but the current version is called. Deploy both at once."
            )
    if called:
        node["config"]["children"] = [child | {"definitionID": called}]
    elif not reader.was_exported(element) and not element.attributes.get("camunda:caseRef"):
        reader.reject(element, "names no process to call. Set its called element.")


def _read_business_key(reader: ProcessReader, item: XmlElement, text: str, child: Fields) -> None:
    if _PARENT_BUSINESS_KEY.fullmatch(text):
        child["inheritBusinessKey"] = True
        return
    error_count = len(reader.errors)
    rule = reader.read_juel(item, text)
    if len(reader.errors) == error_count:
        child["labels"] = {BUSINESS_KEY_LABEL: rule}
    else:
        # The process can run without the key, so an expression that cannot be translated is only a warning.
        del reader.errors[error_count:]
        reader.warn(item, "has a businessKey that cannot be translated, and is not applied. Compute it in a variable.")


def _read_passed_variables(reader: ProcessReader, element: XmlElement, node: Fields, child: Fields) -> None:
    """Read `camunda:in` and `camunda:out`. Camunda 7 passes only the variables that they list."""
    passed_in: Fields = {}
    passed_out: Fields = {}
    form_map: dict[str, str] = {}
    returns_all = False
    for item in element.read_all("camunda:in", "camunda:out"):
        is_in = item.tag == "camunda:in"
        if is_in and (business_key := item.get("businessKey")):
            _read_business_key(reader, item, business_key, child)
        if item.attributes.get("variables") == "all":
            item.get("variables")
            child |= {"inherit": True} if is_in else {}
            returns_all |= not is_in
        elif target := item.get("target"):
            source, expression = item.get("source"), item.get("sourceExpression")
            rule = {"var": source} if source and not has_juel(source) else reader.read_juel(item, source or expression)
            (passed_in if is_in else passed_out)[target] = rule
    mapping = node.get("mapping", {})
    outputs = mapping.get("outputs") or {}
    used_names = {name for target, rule in passed_in.items() for name in find_variables(rule) if name != target}
    used_names.update(mapping.get("inputs") or (), find_variables([*outputs.values()]))
    for target, rule in passed_in.items():
        # An input mapping passes an absent variable as null. Its name must not shadow a variable that another rule
        # reads, or capture a variable that the child returns.
        add_mapping(
            node, "inputs", path := f"{target}ForChild" if returns_all or target in used_names else target, rule
        )
        form_map[target] = path
    if passed_out or (outputs and not returns_all):
        # Output parameters are evaluated last, and can read the targets of `camunda:out`.
        node.setdefault("mapping", {})["fromResult"] = passed_out
    if form_map:
        child["formMap"] = form_map
    if not returns_all:
        isolate_result(node)


def read_multi_instance(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    if (loop := element.read_first("multiInstanceLoopCharacteristics")) is None:
        node.pop("multiInstance", None)
        return
    multi_instance = node.setdefault("multiInstance", {})
    multi_instance["sequential"] = loop.get_boolean("isSequential")
    if not reader.was_exported(element):
        multi_instance["sharedVariables"] = True
    fields: Fields = {}
    if count := loop.read_text("loopCardinality"):
        fields["count"] = int(count) if count.isdecimal() and len(count) < 19 else reader.read_expression(loop, count)
    if zeebe := loop.read_first("zeebe:loopCharacteristics"):
        fields["forEach"] = reader.read_feel(zeebe, "=" + zeebe.get("inputCollection").removeprefix("="))
        fields["itemVariable"] = zeebe.get("inputElement") or None
        output = zeebe.get("outputElement")
        if result := zeebe.get("outputCollection"):
            fields |= {"resultVariable": result, "output": reader.read_feel(zeebe, "=" + output.removeprefix("="))}
        # Zeebe counts from 1.
        fields["indexVariable"] = "loopIndex"
        add_mapping(node, "inputs", "loopCounter", {"+": [{"var": "loopIndex"}, 1]})
    else:
        if items := loop.get("camunda:collection") or loop.read_text("loopDataInputRef"):
            fields["forEach"] = reader.read_juel(loop, items) if has_juel(items) else {"var": items}
        item = loop.read_first("inputDataItem")
        fields["itemVariable"] = loop.get("camunda:elementVariable") or (item and item.get("name")) or None
        fields["indexVariable"] = None if reader.was_exported(element) else "loopCounter"
    if isinstance(fields.get("forEach"), list):
        fields["forEach"] = {"if": [True, fields["forEach"], None]}  # The field accepts no list literal.
    if until := loop.read_first("completionCondition"):
        fields["until"] = reader.read_condition(until, _ZEEBE_COUNTS if zeebe else None)
    if "count" in fields or "forEach" in fields:
        multi_instance.pop("count", None)
        multi_instance.pop("forEach", None)
    multi_instance |= {key: value for key, value in fields.items() if value is not None}
    if ("count" in multi_instance) == ("forEach" in multi_instance):
        reader.reject(loop, "is multi-instance, and needs either a collection or a cardinality. Set exactly one.")


def check_multi_instance(reader: ProcessReader, element: XmlElement, node: Fields) -> None:
    """Reject a completion condition or output that reads an input, which no longer exists when it is evaluated."""
    multi_instance = node.get("multiInstance", {})
    expired = {"numberOfTerminatedInstances", *(node.get("mapping", {}).get("inputs") or ())}
    for name in sorted(
        expired.intersection(find_variables([multi_instance.get("until"), multi_instance.get("output")]))
    ):
        reader.reject(
            element, f"reads {abbreviate(name)} after its iteration has ended. Put it in the iteration's result."
        )


def list_parameter_names(element: XmlElement, side: str) -> list[str]:
    return [item.get("name") for item in list_parameters(element, side)]


def list_parameters(element: XmlElement, side: str) -> list[XmlElement]:
    """Return the Camunda 7 parameters of `element`. `side` is "input" or "output"."""
    return [item for io in element.find_all("camunda:inputOutput") for item in io.find_all(f"camunda:{side}Parameter")]


def check_boundary_timer(reader: ProcessReader, element: XmlElement, node: Fields, activity: XmlElement) -> None:
    """Reject a timer that reads an input of `activity`. Unlike Camunda 7, Towpath sets the timer before them."""
    read_names = set(find_variables([node["config"].get("timerDate"), node["config"].get("timerDuration")]))
    if not read_names or activity.find_all("multiInstanceLoopCharacteristics"):
        return
    for name in sorted(read_names.intersection(list_parameter_names(activity, "input"))):
        reader.reject(
            element, f"reads {abbreviate(name)}, an input of its activity. Read the variables that it comes from."
        )


def find_variables(rule: Any) -> Iterator[str]:
    return (path.partition(".")[0] for path in find_read_paths(rule))
