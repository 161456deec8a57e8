"""A mutable process graph into which the nodes for listeners are inserted, and their positions in the diagram."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from towpath.diagram.geometry import Box, Decoration, Diagram, Point, Route, Shape, get_center
from towpath.diagram.layout import build_elbow_route, complete_diagram
from towpath.formats.bpmn.importer.reader import Fields
from towpath.model.definition import WorkflowDefinitionDraft


class Insertion(NamedTuple):
    """A generated task, inserted before or after the node `anchor` or on the edge `anchor`."""

    node: str
    side: Literal["before", "after", "on"]
    anchor: str
    edge: str
    """The ID of the edge that was generated with the task."""


class ProcessGraph:
    def __init__(self, nodes: dict[str, Fields], edges: list[Fields]) -> None:
        self.nodes: dict[str, Fields] = {}
        self.edges = edges
        self.members: defaultdict[str | None, dict[str, None]] = defaultdict(dict)
        self.boundary_events: defaultdict[str, list[Fields]] = defaultdict(list)
        self.incoming: defaultdict[str, list[Fields]] = defaultdict(list)
        self.outgoing: defaultdict[str, list[Fields]] = defaultdict(list)
        self.insertions: list[Insertion] = []
        self.replaced_events: dict[str, str] = {}
        """For each generated START, the ID of the event whose shape it takes over."""
        self.wrapper_ids: dict[str, str] = {}
        """For each wrapped activity, the ID of the outermost generated SCOPE, which takes over its shape."""
        self._used_ids = {*nodes, *(edge["id"] for edge in edges)}
        for node_id, node in nodes.items():
            self.nodes[node_id] = node
            self.members[self.get_parent(node_id)][node_id] = None
            self.boundary_events[str(node.get("attachedToNodeID", ""))].append(node)
        for edge in edges:
            self._index_edge(edge)

    def get_parent(self, node_id: str) -> str | None:
        parent = self.nodes[node_id].get("parentNodeID")
        return None if parent is None else str(parent)

    def add_node(self, preferred_id: str, parent: str | None, node: Fields) -> str:
        """Add `node` and return its ID, which is `preferred_id` with underscores appended until it is unique."""
        self.nodes[node_id := self._allocate_id(preferred_id)] = node
        self.set_parent(parent, [node_id])
        return node_id

    def set_parent(self, parent: str | None, node_ids: list[str]) -> None:
        for node_id in node_ids:
            self.members[self.get_parent(node_id)].pop(node_id, None)
            self.members[parent][node_id] = None
            self.nodes[node_id]["parentNodeID"] = parent

    def add_edge(self, source: str, destination: str, **fields: object) -> str:
        edge_id = self._allocate_id(f"{source}.flow")
        self.edges.append({"id": edge_id, "sourceNodeID": source, "destinationNodeID": destination, **fields})
        self._index_edge(self.edges[-1])
        return edge_id

    def insert_before(self, anchor: str, preferred_id: str, task: Fields) -> None:
        node_id = self.add_node(preferred_id, self.get_parent(anchor), task)
        self._move_incoming(node_id, anchor)
        self.insertions.append(Insertion(node_id, "before", anchor, self.add_edge(node_id, anchor)))

    def insert_after(self, anchor: str, preferred_id: str, task: Fields) -> None:
        node_id = self.add_node(preferred_id, self.get_parent(anchor), task)
        self._move_outgoing(node_id, anchor)
        self.insertions.append(Insertion(node_id, "after", anchor, self.add_edge(anchor, node_id)))

    def insert_on(self, edge: Fields, preferred_id: str, task: Fields) -> None:
        """Redirect `edge`, with its condition, through `task`. Call this last: it does not update `incoming`."""
        node_id = self.add_node(preferred_id, self.get_parent(edge["sourceNodeID"]), task)
        self.insertions.append(Insertion(node_id, "on", edge["id"], self.add_edge(node_id, edge["destinationNodeID"])))
        edge["destinationNodeID"] = node_id

    def list_starts(self) -> list[str]:
        return [node_id for node_id in self.members[None] if self.nodes[node_id]["nodeType"] == "START"]

    def wrap_process(self, preferred_id: str) -> str:
        """Move every top-level node except the only START into a new SCOPE that follows it, and return its ID."""
        [start] = self.list_starts()
        children = [node_id for node_id in self.members[None] if node_id != start]
        scope = self.add_node(preferred_id, None, {"nodeType": "SCOPE", "name": ""})
        self.set_parent(scope, children)
        inner_start = self.add_node(f"{scope}.start", scope, {"nodeType": "START", "name": ""})
        self._move_outgoing(inner_start, start)
        self.replaced_events[inner_start] = start
        self.add_edge(start, scope)
        return scope

    def wrap_activity(self, node_id: str) -> Fields:
        """Move an activity into a new SCOPE that takes over its edges and boundary events, and return the SCOPE."""
        level, node = self.get_parent(node_id), {"nodeType": "SCOPE", "name": self.nodes[node_id].get("name", node_id)}
        scope = self.add_node(f"{node_id}.scope", level, node)
        self.wrapper_ids.setdefault(node_id, scope)
        self._move_incoming(scope, node_id)
        self._move_outgoing(scope, node_id)
        for boundary_event in self.boundary_events.pop(node_id, ()):
            boundary_event["attachedToNodeID"] = scope
        self.set_parent(scope, [node_id])
        self.add_edge(self.add_node(f"{scope}.start", scope, {"nodeType": "START", "name": ""}), node_id)
        return node

    def _move_incoming(self, new_id: str, old_id: str) -> None:
        self.incoming[new_id] = self.incoming.pop(old_id, [])
        for edge in self.incoming[new_id]:
            edge["destinationNodeID"] = new_id

    def _move_outgoing(self, new_id: str, old_id: str) -> None:
        self.outgoing[new_id] = self.outgoing.pop(old_id, [])
        for edge in self.outgoing[new_id]:
            edge["sourceNodeID"] = new_id

    def _index_edge(self, edge: Fields) -> None:
        self.incoming[edge["destinationNodeID"]].append(edge)
        self.outgoing[edge["sourceNodeID"]].append(edge)

    def _allocate_id(self, preferred_id: str) -> str:
        while preferred_id in self._used_ids:
            preferred_id += "_"
        self._used_ids.add(preferred_id)
        return preferred_id


_WIDTH, _HEIGHT, _GAP = 100.0, 80.0, 140.0
"""The size of a generated task, and the width of the column that is inserted for it."""


def fit_generated_nodes(draft: WorkflowDefinitionDraft, graph: ProcessGraph, diagram: Diagram) -> Diagram:
    shapes = dict(diagram.shapes)
    for start, event in graph.replaced_events.items():
        if event in shapes:
            shapes[start] = replace(shapes[event], label=None)
    for activity, scope in graph.wrapper_ids.items():
        if activity in shapes:
            shapes[scope] = replace(shapes.pop(activity), collapsed=True)
    decorations = tuple(
        replace(item, members=tuple(graph.wrapper_ids.get(key, key) for key in item.members))
        for item in diagram.decorations
    )
    diagram = replace(diagram, shapes=shapes, decorations=decorations)
    if graph.insertions:
        diagram = _insert_tasks(draft, graph.insertions, diagram)
    needs_layout = graph.replaced_events or any(
        key in shapes for item in graph.wrapper_ids for key in graph.members[item]
    )
    if not needs_layout:
        return diagram
    # Convert all coordinates to floats, so that the diagram is unchanged by an export and import.
    return msgspec.convert(msgspec.to_builtins(complete_diagram(draft, diagram)), Diagram)


class _ColumnInserter:
    """Moves elements to the right to insert an empty column at each x in `cuts`."""

    def __init__(self, cuts: list[float]) -> None:
        self.cuts = cuts

    def get_offset(self, x: float) -> float:
        return _GAP * bisect_left(self.cuts, x)

    def move_box(self, box: Box | None, offset: float | None = None) -> Box | None:
        return box and replace(box, x=box.x + (self.get_offset(get_center(box)[0]) if offset is None else offset))

    def move_shape(self, shape: Shape, is_container: bool) -> Shape:
        box = shape.box
        offset = self.get_offset(box.x + 1 if is_container else get_center(box)[0])
        added_width = self.get_offset(box.x + box.width - 1) - offset if is_container else 0
        moved_box = replace(box, x=box.x + offset, width=box.width + added_width)
        return replace(shape, box=moved_box, label=self.move_box(shape.label, offset))

    def move_route(self, route: Route) -> Route:
        return Route(
            points=tuple((x + self.get_offset(x), y) for x, y in route.points), label=self.move_box(route.label)
        )

    def move_decoration(self, item: Decoration, old_shapes: dict[str, Shape]) -> Decoration:
        """Move `item`. The endpoints of an association move with the shapes that they connect."""
        shape = item.shape and self.move_shape(item.shape, item.kind in ("pool", "lane", "group"))
        if item.route is None:
            return replace(item, shape=shape)
        points = list(self.move_route(item.route).points)
        for end, key in zip((0, -1), item.members, strict=False):
            if key in old_shapes:
                x, y = item.route.points[end]
                points[end] = x + self.get_offset(get_center(old_shapes[key].box)[0]), y
        return replace(item, shape=shape, route=replace(item.route, points=tuple(points)))


def _insert_tasks(draft: WorkflowDefinitionDraft, insertions: list[Insertion], diagram: Diagram) -> Diagram:
    routes, positions = dict(diagram.routes), []
    for order, item in enumerate(insertions):
        if position := _find_position(item, diagram):
            # At the same position, a later insertion is closer to its anchor.
            positions.append((position[0], order if item.side == "before" else -order, position[1], item.node))
            if item.side == "on" and routes[item.anchor] is (original := diagram.routes[item.anchor]):
                cut = _find_widest_segment(original.points) + 1
                routes[item.anchor] = replace(original, points=(*original.points[:cut], position))
                routes[item.edge] = Route(points=(position, *original.points[cut:]))
    positions.sort()
    columns = _ColumnInserter([x for x, *_ in positions])
    parents = {node.parent_node_id for node in draft.nodes.values()}
    shapes = {
        key: columns.move_shape(shape, key in parents and not shape.collapsed) for key, shape in diagram.shapes.items()
    }
    for index, (x, _, y, key) in enumerate(positions):
        shapes[key] = Shape(box=Box(x + index * _GAP + (_GAP - _WIDTH) / 2, y - _HEIGHT / 2, _WIDTH, _HEIGHT))
    new_routes = {}
    for edge in draft.edges:
        source, target = shapes.get(edge.source_node_id), shapes.get(edge.destination_node_id)
        if source and target and edge.id in routes:
            route = columns.move_route(routes[edge.id])
            new_routes[edge.id] = replace(
                route, points=_snap_to_border(_snap_to_border(route.points[::-1], source.box)[::-1], target.box)
            )
        elif source and target and not diagram.shapes.keys() >= {edge.source_node_id, edge.destination_node_id}:
            new_routes[edge.id] = build_elbow_route(source.box, target.box)
    old_shapes = {item.id: item.shape for item in diagram.decorations if item.shape} | diagram.shapes
    decorations = tuple(columns.move_decoration(item, old_shapes) for item in diagram.decorations)
    return Diagram(shapes=shapes, routes=new_routes, decorations=decorations)


def _find_position(insertion: Insertion, diagram: Diagram) -> Point | None:
    """Return where the column of `insertion` is inserted, or `None` if its anchor is not drawn."""
    if insertion.side == "on":
        if (route := diagram.routes.get(insertion.anchor)) is None:
            return None
        (x1, y1), (x2, y2) = route.points[(first := _find_widest_segment(route.points)) : first + 2]
        return (x1 + x2) / 2, (y1 + y2) / 2
    if (shape := diagram.shapes.get(insertion.anchor)) is None:
        return None
    box = shape.box
    return box.x - 10 if insertion.side == "before" else box.x + box.width + 10, get_center(box)[1]


def _find_widest_segment(points: tuple[Point, ...]) -> int:
    """Return the index of the segment with the largest horizontal extent."""
    widths = [abs(b[0] - a[0]) for a, b in pairwise(points)]
    return widths.index(max(widths))


def _snap_to_border(points: tuple[Point, ...], box: Box) -> tuple[Point, ...]:
    """Return `points` with the last point moved onto the border of `box`."""
    *rest, (x1, y1), (x, y) = points
    if box.x - 1 <= x <= box.x + box.width + 1 and y in (box.y, box.y + box.height) and x == x1:
        return points
    center_x, center_y = get_center(box)
    if abs(x - x1) >= abs(y - y1):
        return *rest, (x1, y1), (box.x if x1 <= center_x else box.x + box.width, min(max(y, box.y), box.y + box.height))
    return *rest, (center_x if rest else x1, y1), (center_x, box.y if y1 < center_y else box.y + box.height)
