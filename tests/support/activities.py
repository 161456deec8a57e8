"""Small definitions around STATE, WAIT and SUBPROCESS, whose edges have actions."""

from tests.support.flows import build_graph


def build_activity(node_type, **config):
    return {"nodeType": node_type, "config": config}


def build_edge(source, destination, **fields):
    return {"sourceNodeID": source, "destinationNodeID": destination, **fields}


def add_edge_actions(definition):
    """Give the outgoing edge of each STATE, WAIT and SUBPROCESS node the action "go"."""
    for edge in definition["edges"]:
        if definition["nodes"][edge["sourceNodeID"]]["nodeType"] in ("STATE", "WAIT", "SUBPROCESS"):
            edge["action"] = "go"
    return definition


def build_action_choice(host, *actions, id="flow", boundary=None, guards=None):
    """The activity `host` with an END for each action. The variable `left` gets the action, or "boundary"."""
    exits = [*actions, *(["boundary"] if boundary else [])]
    ends = {f"by_{name}": {"nodeType": "END", "effects": [{"set": {"left": name}}]} for name in exits}
    definition = build_graph(id, {"host": host, **ends}, ["start", "host"])
    del definition["nodes"]["end"]
    for action in actions:
        definition["edges"].append(
            build_edge("host", f"by_{action}", action=action, condition=(guards or {}).get(action))
        )
    if boundary:
        definition["nodes"]["boundary"] = boundary
        definition["edges"].append(build_edge("boundary", "by_boundary"))
    return definition


async def find_token(run, node="host"):
    return next((token for token in (await run.instance()).waiting if token.position_node_id == node), None)
