"""Definitions under the bpmn rules: a short notation, and random graphs of no particular shape."""

import re
from itertools import pairwise

_GATEWAYS = {"x": ("XOR", "SPLIT"), "m": ("XOR", "JOIN"), "and": ("AND", "SPLIT"), "or": ("OR", "SPLIT")}
_GATEWAYS["race"] = ("EVENT", "SPLIT")


def build_bpmn(paths, id="flow", **fields_by_node):
    """A definition from paths such as ``"start>a>box>end box:start1>b"``, with more fields for the nodes named.

    Edges: ``>`` plain, ``=`` default, and ``?`` if the variable `to_DESTINATION` holds. ``box:`` puts a path in that
    SCOPE. A node's letters give its kind: start, end, kill (terminate), fail (error END), x and m (XOR), and, or, race,
    box (SCOPE), user (STATE), msg, raise (escalation), and else a task. Boundary events of the activity X are
    side_X, stop_X (interrupting), catch_X (error) and hear_X (escalation). A message is named after its node.
    """
    nodes, edges = {}, []
    for path in paths.split():
        parent, _, path = path.rpartition(":")
        names, operators = re.split("[>?=]", path), re.findall("[>?=]", path)
        for name in names:
            nodes.setdefault(name, _build_node(name) | {"parentNodeID": parent or None} | fields_by_node.get(name, {}))
        for (source, destination), operator in zip(pairwise(names), operators, strict=True):
            fields = {">": {}, "=": {"isDefault": True}, "?": {"condition": {"var": f"to_{destination}"}}}[operator]
            edges.append({"sourceNodeID": source, "destinationNodeID": destination, **fields})
    return {"id": id, "rules": "bpmn", "nodes": nodes, "edges": edges}


def get_node_kind(name):
    return re.match("[a-z]+", name)[0]


def _build_node(name):
    kind, activity = get_node_kind(name), {"attachedToNodeID": name.partition("_")[2]}
    if kind in _GATEWAYS:
        return {"nodeType": "GATEWAY", "gatewayType": _GATEWAYS[kind][0], "mode": _GATEWAYS[kind][1]}
    message = {"nodeType": "EVENT", "eventType": "MESSAGE", "config": {"messageName": name}}
    escalation = {"nodeType": "EVENT", "eventType": "ESCALATION", "config": {"escalationCode": "HELP"}}
    return {
        "start": {"nodeType": "START"},
        "end": {"nodeType": "END"},
        "kill": {"nodeType": "END", "config": {"terminate": True}},
        "fail": {"nodeType": "END", "config": {"errorCode": "BAD"}},
        "box": {"nodeType": "SCOPE"},
        "user": {"nodeType": "STATE"},
        "msg": message,
        "side": message | activity,
        "stop": message | activity | {"cancelActivity": True},
        "catch": {"nodeType": "EVENT", "eventType": "ERROR", "config": {"errorCode": "BAD"}} | activity,
        "raise": escalation,
        "hear": escalation | activity,
    }.get(kind, {"nodeType": "TASK", "config": {"taskType": "work"}})


def generate_graph(rng, deep=False):
    """With `deep` it also has SCOPEs, multi-instance nodes, errors and escalations."""
    return _GraphGenerator(rng, deep).generate_definition()


class _GraphGenerator:
    """Grows nested blocks, then adds, moves and removes edges at random."""

    def __init__(self, rng, deep):
        self.rng, self.deep, self.count, self.paths, self.fields = rng, deep, 0, [], {}

    def generate_definition(self):
        self._generate_scope("", self.rng.randint(1, 5))
        return build_bpmn(" ".join(self.paths), **self.fields)

    def _create_name(self, kind, activity=""):
        self.count += 1
        return f"{kind}{self.count}" + (activity and f"_{activity}")

    def _generate_scope(self, parent, size):
        rng, start = self.rng, self._create_name("start")
        edges = [[start, ">", self._create_name(rng.choice(["end", "end", "end", "t", "kill"]))]]
        for _ in range(size):
            self._expand_edge(edges, rng.choice(edges), parent)
        for _ in range(rng.choice([0, 1, 1, 2])):
            self._mutate_edges(edges)
        self.paths += [f"{parent}:{''.join(edge)}" for edge in edges]
        scope_ids = {name for edge in edges for name in edge[::2] if name.startswith("box")}
        for scope_id in sorted(scope_ids):
            self._generate_scope(scope_id, rng.randint(0, 2))

    def _expand_edge(self, edges, edge, parent):
        rng, after = self.rng, edge[2]
        if edge[0].startswith("race"):
            return
        kind = rng.choice(["t", "t", "and", "and", "and", "or", "x", "race", "implicit", "loop", "boundary"])
        if kind in ("t", "boundary"):
            edge[2] = activity = self._create_activity(parent)
            edges.append([activity, ">", after])
            if kind == "boundary" and not activity.startswith("raise"):
                boundary = self._create_name(rng.choice(["side", "stop", *["catch", "hear"] * self.deep]), activity)
                edges.append([boundary, ">", rng.choice([after, self._create_name("end")])])
            return
        if kind == "loop":
            edge[2], split = self._create_name(rng.choice("tm")), self._create_name("x")
            edges += [[edge[2], ">", split], [split, "?", edge[2]], [split, "=", after]]
            return
        edge[2] = split = self._create_name("t" if kind == "implicit" else kind)
        join = self._create_name({"implicit": rng.choice(["and", "or"]), "x": "m", "race": "m"}.get(kind, kind))
        for operator in {"or": rng.choice(["??", "?=", ">?"]), "x": rng.choice(["??", "?="])}.get(kind, ">>"):
            branch = self._create_name("msg") if kind == "race" else self._create_activity(parent)
            edges += [[split, operator, branch], [branch, ">", join]]
        edges.append([join, ">", after])

    def _create_activity(self, parent):
        rng = self.rng
        if not self.deep:
            return self._create_name("t")
        name = self._create_name(rng.choice(["t", "t", "msg", "user", "raise" if parent else "box", "box"]))
        if not name.startswith("raise") and rng.random() < 0.25:
            iterations = {"count": rng.randint(0, 3), "sequential": rng.random() < 0.5, "until": rng.random() < 0.2}
            self.fields[name] = {"multiInstance": iterations | {"output": {"var": "out"}, "resultVariable": "outs"}}
        return name

    def _mutate_edges(self, edges):
        rng = self.rng
        names = sorted({name for edge in edges for name in edge[::2]})
        targets = [name for name in names if not name.startswith("start") and "_" not in name]
        target = rng.choice([*targets, *targets, self._create_name(rng.choice(["end", "kill", "fail"]))])
        source, change = rng.choice(edges)[0], rng.random()
        if change < 0.4:
            rng.choice(edges)[2] = target
        elif change < 0.9:
            edges.append([source, ">" if get_node_kind(source) in ("and", "race") else rng.choice(">??"), target])
        elif len(edges) > 2:
            edges.remove(rng.choice(edges[1:]))


async def start_bpmn(simulation, paths, context=None, **fields_by_node):
    await simulation.deploy(build_bpmn(paths, **fields_by_node))
    return await simulation.start("flow", context)


async def complete_tasks(simulation, nodes):
    """Complete each node in order, and return the waiting nodes after each, joined by spaces."""
    return [" ".join((await simulation.complete(node)).waiting) for node in nodes.split()]
