"""Adds subprocesses and event subprocesses to a definition in file form."""

from tests.support.flows import build_graph, build_task
from tests.support.random_workflows import EVENTS, generate_workflow


def add_scope_contents(definition, scope_id, start_id, start, nodes):
    """Put `start`, the sequence `nodes` and an END inside the SCOPE `scope_id`."""
    contents = {start_id: start, **nodes}
    if contents[[*contents][-1]]["nodeType"] != "END":
        contents[f"{scope_id}_end"] = {"nodeType": "END"}
    definition["nodes"] |= {node_id: node | {"parentNodeID": scope_id} for node_id, node in contents.items()}
    definition["edges"] += build_graph("", {}, [*contents])["edges"]


def add_subprocess_contents(definition, scope_id, **nodes):
    add_scope_contents(definition, scope_id, f"{scope_id}_start", {"nodeType": "START"}, nodes)


def add_event_subprocess(definition, name, trigger_type, *, parent=None, nodes=None, interrupting=False, **config):
    """Add the SCOPE `name`, with the START `on_<name>` and by default one task, `<name>_task`.

    `name` is also the default name or code of its event.
    """
    name_field = {
        "MESSAGE": "messageName",
        "SIGNAL": "signalName",
        "ERROR": "errorCode",
        "ESCALATION": "escalationCode",
    }.get(trigger_type)
    config = {name_field: name, **config} if name_field else config
    config |= {"triggerType": trigger_type, "interrupting": interrupting or trigger_type == "ERROR"}
    definition["nodes"][name] = {"nodeType": "SCOPE", "triggeredByEvent": True, "parentNodeID": parent}
    start = {"nodeType": "START", "config": config}
    add_scope_contents(definition, name, f"on_{name}", start, nodes or {f"{name}_task": build_task()})


def add_random_event_subprocesses(rng, definition, parent=None, depth=0):
    """Add one or two event subprocesses with random contents to the scope `parent`, and sometimes more inside those."""
    nodes = definition["nodes"]
    thrown_codes = {
        trigger_type: [node["config"][field] for node in nodes.values() if node.get("eventType") == trigger_type]
        for trigger_type, field in (("ERROR", "errorCode"), ("ESCALATION", "escalationCode"))
    }
    for trigger_type in rng.sample(EVENTS, rng.randint(1, 2)):
        name, config = f"handler{len(nodes)}", {}
        if trigger_type == "TIMER":
            config = rng.choice([{"timerDuration": "PT30M"}, {"timerCycle": "R2/PT20M"}])
        elif trigger_type in thrown_codes:
            config = {
                f"{trigger_type.lower()}Code": rng.choice(["UNCAUGHT", "GAVE_UP", "*", *thrown_codes[trigger_type][:2]])
            }
        else:
            config = {"resultVariable": f"{name}_payload"}
        add_event_subprocess(definition, name, trigger_type, parent=parent, interrupting=rng.random() < 0.3, **config)
        # The contents go into a subprocess, in place of the default task.
        scope_id = f"{name}_task"
        nodes[scope_id] = {"nodeType": "SCOPE", "parentNodeID": name}
        _copy_into_scope(generate_workflow(rng, size=rng.randint(0, 2)), definition, scope_id)
        if depth < 2 and rng.random() < 0.4:
            add_random_event_subprocesses(rng, definition, rng.choice([name, scope_id]), depth + 1)


def _copy_into_scope(source, definition, scope_id):
    def add_prefix(fields):
        return {name: f"{scope_id}_{value}" if name.endswith("NodeID") else value for name, value in fields.items()}

    for node_id, node in source["nodes"].items():
        definition["nodes"][f"{scope_id}_{node_id}"] = add_prefix(node) | {"parentNodeID": scope_id}
    definition["edges"] += map(add_prefix, source["edges"])
