"""Computes the position of every node and edge of a definition.

The automatic layout is a layered graph layout of one level at a time. A level is the process or the content of a SCOPE.
`Levels` partitions the graph, a `Cell` measures a node, `LayerAssignment` and `RowAssignment` assign columns and rows,
`ComputedLayout` routes the edges, and `complete_diagram` combines the levels.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf

import msgspec
from msgspec.structs import replace

from towpath.diagram.geometry import Box, Diagram, Point, Route, Shape, compute_bounds
from towpath.diagram.notation import get_edge_label, get_element_tag, get_node_label, is_link_jump
from towpath.diagram.text import EDGE_LABEL_WIDTH, LINE_HEIGHT, Size, measure_label, measure_text, wrap_text
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.nodes import (
    ActivityNode,
    EndNode,
    EventNode,
    ScopeNode,
    StartNode,
    WorkflowNode,
    is_event_subprocess,
)

_MARGIN = 40


def build_diagram(draft: WorkflowDefinitionDraft) -> Diagram:
    """Return the authored diagram if it covers `draft`, and otherwise an automatic one. Dangling edges get no route."""
    return read_authored_diagram(draft) or complete_diagram(draft, Diagram(shapes={}, routes={}))


def _find_authored_layout(
    levels: Levels, scope_id: str | None, partial: Diagram, layouts: dict[str | None, LevelLayout]
) -> LevelLayout | None:
    """Return the level `scope_id` of `partial`, or `None` if it lacks an element or a SCOPE is too small."""
    node_ids = levels.list_node_ids(scope_id)
    edge_ids = [link.edge.id for link in levels.links[scope_id] if link.is_drawn]
    if not (node_ids and partial.shapes.keys() >= set(node_ids) and partial.routes.keys() >= set(edge_ids)):
        return None
    for node_id in node_ids:
        box = partial.shapes[node_id].box
        if node_id in layouts and (box.width < layouts[node_id].width or box.height < layouts[node_id].height):
            return None
    return LevelLayout({key: partial.shapes[key] for key in node_ids}, {key: partial.routes[key] for key in edge_ids})


def _compute_level_layout(cells: dict[str, Cell], links: list[Link]) -> LevelLayout:
    """Stack the event subprocesses below the sequence flows, so that their width does not stretch a column."""
    linked_ids = {cell_id for link in links for cell_id in (link.source, link.target)}
    detached = {key: cell for key, cell in cells.items() if is_event_subprocess(cell.node) and key not in linked_ids}
    flow = ComputedLayout({key: cell for key, cell in cells.items() if key not in detached}, links)
    if not detached:
        return flow
    shapes: dict[str, Shape] = {}
    routes: dict[str, Route] = {}
    top = 0.0
    for layout in (flow, *(ComputedLayout({key: cell}, []) for key, cell in detached.items())):
        layout.place_at(0, top, shapes, routes)
        top += layout.height + _MARGIN
    return LevelLayout(shapes, routes)


def complete_diagram(draft: WorkflowDefinitionDraft, partial: Diagram) -> Diagram:
    """Return an automatic diagram in which every level that `partial` fully covers keeps its layout."""
    levels = Levels(draft)
    layouts: dict[str | None, LevelLayout] = {}
    for scope_id in reversed(levels.scope_ids):
        if authored := _find_authored_layout(levels, scope_id, partial, layouts):
            layouts[scope_id] = authored
            continue
        cells = {}
        for node_id in levels.members[scope_id]:
            content_size = (layouts[node_id].width, layouts[node_id].height) if node_id in layouts else None
            boundary_events = {event_id: draft.nodes[event_id] for event_id in levels.boundary_events[node_id]}
            cells[node_id] = build_cell(node_id, draft.nodes[node_id], boundary_events, content_size)
        layouts[scope_id] = _compute_level_layout(cells, levels.links[scope_id])

    shapes: dict[str, Shape] = {}
    routes: dict[str, Route] = {}
    for scope_id in levels.scope_ids:
        if scope_id is None:
            layouts[scope_id].place_at(_MARGIN, _MARGIN, shapes, routes)
        else:
            box, layout = shapes[scope_id].box, layouts[scope_id]
            top_padding = min(SCOPE_PADDING, (box.height - layout.height) // 2)
            layout.place_at(box.x + (box.width - layout.width) // 2, box.y + top_padding, shapes, routes)
            shapes[scope_id] = Shape(box=box)
    for edge in levels.cross_scope_edges:
        routes[edge.id] = build_elbow_route(shapes[edge.source_node_id].box, shapes[edge.destination_node_id].box)
    return Diagram(
        shapes={node_id: shapes[node_id] for node_id in draft.nodes},
        routes={edge.id: routes[edge.id] for edge in draft.edges if edge.id in routes},
    )


_MAX_COORDINATE = 1e9


def read_authored_diagram(draft: WorkflowDefinitionDraft) -> Diagram | None:
    """Return `metadata.diagram` without the elements that `draft` no longer has.

    Return `None` if it is absent, is malformed, or lacks a visible node or edge of `draft`.
    """
    try:
        diagram = msgspec.convert((draft.metadata or {}).get("diagram"), Diagram)
    except msgspec.ValidationError:
        return None
    if not all(_check_coordinates(diagram)):
        return None
    shapes: dict[str, Shape] = {}
    levels = Levels(draft)
    for scope_id in levels.scope_ids:
        if scope_id is None or (scope_id in shapes and not shapes[scope_id].collapsed):
            for node_id in levels.list_node_ids(scope_id):
                if node_id not in diagram.shapes:
                    return None
                shapes[node_id] = diagram.shapes[node_id]
    routes: dict[str, Route] = {}
    for edge in draft.edges:
        if edge.source_node_id in shapes and edge.destination_node_id in shapes:
            if edge.id in diagram.routes:
                routes[edge.id] = diagram.routes[edge.id]
            elif not is_link_jump(draft.nodes[edge.source_node_id], draft.nodes[edge.destination_node_id]):
                return None
    return Diagram(shapes=shapes, routes=routes, decorations=diagram.decorations)


def _check_coordinates(diagram: Diagram) -> Iterator[bool]:
    shapes, routes = diagram.list_shapes(), diagram.list_routes()
    for box in [*(item.box for item in shapes), *(item.label for item in shapes), *(item.label for item in routes)]:
        if box:
            yield abs(box.x) < _MAX_COORDINATE and abs(box.y) < _MAX_COORDINATE
            yield 0 <= box.width < _MAX_COORDINATE and 0 <= box.height < _MAX_COORDINATE
    for route in routes:
        yield len(route.points) > 1 and all(abs(value) < _MAX_COORDINATE for point in route.points for value in point)


@dataclass(eq=False, slots=True)
class Link:
    """An edge between two members of a level. An edge of a boundary event is attributed to the attached activity."""

    edge: WorkflowEdge
    source: str
    target: str
    label: Size | None
    is_drawn: bool

    def get_endpoint(self, *, is_outgoing: bool) -> tuple[str, str]:
        """Return the member ID and the node ID of the source (if `is_outgoing`) or of the target."""
        return (self.source, self.edge.source_node_id) if is_outgoing else (self.target, self.edge.destination_node_id)


class Levels:
    """The members and links of each level, by SCOPE ID. The key of the process level is `None`."""

    def __init__(self, draft: WorkflowDefinitionDraft) -> None:
        nodes = draft.nodes
        self.boundary_events: defaultdict[str, list[str]] = defaultdict(list)
        self.members: defaultdict[str | None, list[str]] = defaultdict(list)
        self.links: defaultdict[str | None, list[Link]] = defaultdict(list)
        self.cross_scope_edges: list[WorkflowEdge] = []
        """The edges between different levels, which only an invalid definition has."""
        activity_ids: dict[str, str] = {}
        parents: dict[str, str | None] = {}
        for node_id, node in nodes.items():
            activity_id = node.attached_to_node_id if isinstance(node, EventNode) else None
            if activity_id is not None and isinstance(nodes.get(activity_id), ActivityNode):
                activity_ids[node_id] = activity_id
                self.boundary_events[activity_id].append(node_id)
            else:
                is_in_scope = isinstance(nodes.get(node.parent_node_id or ""), ScopeNode)
                parents[node_id] = node.parent_node_id if is_in_scope else None
        _break_cycles(parents)
        for node_id, parent in parents.items():
            self.members[parent].append(node_id)

        self.scope_ids: list[str | None] = [None]
        """The keys of the levels, with every level before the levels nested in it."""
        for scope_id in self.scope_ids:
            self.scope_ids += [node_id for node_id in self.members[scope_id] if node_id in self.members]

        for edge in draft.edges:
            source_id, destination_id = edge.source_node_id, edge.destination_node_id
            if source_id not in nodes or destination_id not in nodes:
                continue
            source, target = activity_ids.get(source_id, source_id), activity_ids.get(destination_id, destination_id)
            if parents[source] == parents[target]:
                label = measure_label(get_edge_label(edge), EDGE_LABEL_WIDTH)
                is_drawn = not is_link_jump(nodes[source_id], nodes[destination_id])
                self.links[parents[source]].append(Link(edge, source, target, label, is_drawn))
            else:
                self.cross_scope_edges.append(edge)

    def list_node_ids(self, scope_id: str | None) -> list[str]:
        """Return the members of a level, each followed by its boundary events."""
        return [key for member_id in self.members[scope_id] for key in (member_id, *self.boundary_events[member_id])]


def _break_cycles(parents: dict[str, str | None]) -> None:
    reached_from: dict[str, str] = {}
    for origin_id in parents:
        node_id: str | None = origin_id
        while node_id is not None and node_id not in reached_from:
            reached_from[node_id] = origin_id
            node_id = parents[node_id]
            if node_id is not None and reached_from.get(node_id) == origin_id:
                parents[node_id] = None


SCOPE_PADDING = 36
TASK_PADDING = 6
_EVENT_SIZE, _GATEWAY_SIZE, _TASK_WIDTH, _WIDE_TASK_WIDTH, _TASK_HEIGHT = 36, 50, 100, 150, 80
_EVENT_RADIUS = _EVENT_SIZE // 2


@dataclass(eq=False, slots=True)
class Cell:
    """The space that a node occupies with its label and boundary events, relative to the node's center."""

    node_id: str
    node: WorkflowNode
    box: Box
    label: Size | None = None
    is_label_above: bool = True
    has_edge_on_top: bool = False
    """Whether an edge connects to the top of the node, in which case a label above it moves to the left."""
    boundary_events: dict[str, Shape] = field(default_factory=dict)
    """The shapes of the attached boundary events by node ID, from right to left."""

    def build_shapes(self) -> dict[str, Shape]:
        label = None
        if self.label:
            width, height = self.label
            left = -width - 12 if self.is_label_above and self.has_edge_on_top else -width // 2
            label = Box(left, self.box.y - height - 5 if self.is_label_above else 5 - self.box.y, width, height)
        return {self.node_id: Shape(box=self.box, label=label), **self.boundary_events}

    def compute_extents(self) -> tuple[float, float, float, float]:
        """Return the distances from the center to the left, top, right and bottom of the cell."""
        boxes = [box for shape in self.build_shapes().values() for box in (shape.box, shape.label) if box]
        return (
            -min(box.x for box in boxes),
            -min(box.y for box in boxes),
            max(box.x + box.width for box in boxes),
            max(box.y + box.height for box in boxes),
        )


def build_cell(
    node_id: str, node: WorkflowNode, boundary_events: dict[str, WorkflowNode], content_size: tuple[float, float] | None
) -> Cell:
    """Measure `node`. `content_size` is the width and height of the content of a SCOPE."""
    tag, text = get_element_tag(node), get_node_label(node)
    if tag.endswith(("Event", "Gateway")) and not boundary_events:
        size = _EVENT_SIZE if tag.endswith("Event") else _GATEWAY_SIZE
        return Cell(node_id, node, _build_centered_box(size, size), measure_label(text))

    if content_size and isinstance(node, ScopeNode):
        width, height = content_size[0] + 2 * SCOPE_PADDING, content_size[1] + 2 * SCOPE_PADDING
    else:
        width, height = _measure_task(text)
    labels = {event_id: measure_label(get_node_label(event)) for event_id, event in boundary_events.items()}
    # A label is placed to the right of its event's outgoing edge, so its width adds to the distance between events.
    offsets = [max(_EVENT_SIZE + 8, label[0] + 20 if label else 0) for label in labels.values()]
    box = _build_centered_box(max(width, sum(offsets[1:]) + _EVENT_SIZE + 12), height)
    cell, x, y = Cell(node_id, node, box), box.width // 2 - _EVENT_RADIUS - 6, box.height // 2
    for index, (event_id, label) in enumerate(labels.items()):
        x -= offsets[index] if index else 0
        cell.boundary_events[event_id] = Shape(
            box=Box(x - _EVENT_RADIUS, y - _EVENT_RADIUS, _EVENT_SIZE, _EVENT_SIZE),
            label=label and Box(x + 8, y + _EVENT_RADIUS + 2, *label),
        )
    return cell


def _measure_task(text: str) -> tuple[float, float]:
    text_width = _TASK_WIDTH - 2 * TASK_PADDING
    if len(wrap_text(text, text_width, 4)) < 4 and all(measure_text(word) <= text_width for word in text[:200].split()):
        return _TASK_WIDTH, _TASK_HEIGHT
    lines = wrap_text(text, _WIDE_TASK_WIDTH - 2 * TASK_PADDING, 6)
    return _WIDE_TASK_WIDTH, max(_TASK_HEIGHT, len(lines) * LINE_HEIGHT + 38)


def _build_centered_box(width: float, height: float) -> Box:
    width, height = width + width % 2, height + height % 2
    return Box(-width // 2, -height // 2, width, height)


class LayerAssignment:
    """Gives each cell a column, and selects the outgoing link that is drawn straight."""

    def __init__(self, cells: dict[str, Cell], links: list[Link]) -> None:
        self.forward_links: defaultdict[str, list[Link]] = defaultdict(list)
        self.back_links: list[Link] = []
        self.roots: list[str] = []
        """The cells at which the search starts. Every cell is reachable from one of them."""
        self.column = dict.fromkeys(cells, 0)
        self.straight_links: dict[str, Link] = {}
        postorder = self._search_depth_first(cells, links)
        for cell_id in reversed(postorder):
            for link in self.forward_links[cell_id]:
                self.column[link.target] = max(self.column[link.target], self.column[cell_id] + 1)
        self._select_straight_links(cells, postorder)

    def _search_depth_first(self, cells: dict[str, Cell], links: list[Link]) -> list[str]:
        """Classify `links` as forward or back links, and return the cell IDs in postorder."""
        outgoing = defaultdict(list)
        for link in links:
            outgoing[link.source].append(link)
        in_degree = Counter(link.target for link in links)
        is_on_stack: dict[str, bool] = {}
        postorder = []
        for root in sorted(
            cells, key=lambda cell_id: (not isinstance(cells[cell_id].node, StartNode), in_degree[cell_id] > 0)
        ):
            if root in is_on_stack:
                continue
            self.roots.append(root)
            is_on_stack[root] = True
            stack = [(root, iter(outgoing[root]))]
            while stack:
                cell_id, remaining = stack[-1]
                next_link = next(remaining, None)
                if next_link is None:
                    is_on_stack[cell_id] = False
                    postorder.append(stack.pop()[0])
                elif is_on_stack.get(next_link.target):
                    self.back_links.append(next_link)
                else:
                    self.forward_links[cell_id].append(next_link)
                    if next_link.target not in is_on_stack:
                        is_on_stack[next_link.target] = True
                        stack.append((next_link.target, iter(outgoing[next_link.target])))
        return postorder

    def _select_straight_links(self, cells: dict[str, Cell], postorder: list[str]) -> None:
        """Prefer the longest path to a normal END that uses no boundary event and no loop escalation edge."""
        scores: dict[str, tuple[int, int]] = {}
        for cell_id in postorder:
            direct_links = [link for link in self.forward_links[cell_id] if link.edge.source_node_id == cell_id]
            if direct_links:
                best = max(direct_links, key=lambda link: (not link.edge.is_loop_escalation, scores[link.target]))
                self.straight_links[cell_id] = best
                scores[cell_id] = (scores[best.target][0], scores[best.target][1] + 1)
            elif isinstance(node := cells[cell_id].node, EndNode):
                scores[cell_id] = (1 if node.config.error_code or node.config.terminate else 2, 0)
            else:
                scores[cell_id] = (0, 0)


_SPACING = 26
_HALF_ROW_HEIGHT = 40


class Port(Enum):
    """The side at which an edge connects a cell to the edge's row."""

    SAME_ROW = auto()
    BELOW = auto()
    ABOVE = auto()
    BESIDE = auto()
    """The edge runs vertically through the gap next to the cell's column."""


@dataclass(slots=True)
class EdgePlacement:
    link: Link
    y: float
    source_port: Port
    target_port: Port
    label_gap: int
    """The index of the gap that contains the label. Gap `n` is to the left of column `n`."""


class RowAssignment:
    """Gives each cell and edge a vertical position.

    A row is a horizontal line of cells, from the column where it branches off to the column where it joins. Each row is
    placed below everything that already occupies those columns. Rows are placed from right to left and from the inside
    out, so that rows of nested blocks do not cross. An edge between two cells of the main path is routed above the path
    if its target cannot be reached from below.
    """

    def __init__(self, cells: dict[str, Cell], links: list[Link]) -> None:
        self._cells, self._layers = cells, LayerAssignment(cells, links)
        self.column = self._layers.column
        self.y: dict[str, float] = {}
        self.edge_placements: list[EdgePlacement] = []
        self._skyline = Skyline()
        self._lowest_cell_ids: dict[int, str] = {}
        self._is_bottom_outgoing: dict[str, bool] = {}
        """For each node with edges at its bottom: `True` if they are outgoing, `False` if they are incoming."""
        self._loops: defaultdict[str, list[Link]] = defaultdict(list)
        for link in sorted(
            self._layers.back_links, key=lambda link: self.column[link.source] - self.column[link.target]
        ):
            for node_id in {link.source, link.target}:
                self._loops[node_id].append(link)
        self._visited: set[str] = set()
        self._place_labels(links)
        self.extents = {cell_id: cell.compute_extents() for cell_id, cell in cells.items()}
        self._main_path: set[str] = set()
        self._upper_skyline = Skyline()
        """The occupied height above the main path."""
        self._is_top_outgoing: dict[str, bool] = {}
        for root in self._layers.roots:
            row = self._place_row(None, root)
            if not self._main_path:
                self._set_main_path(row)
            stack = [self._iterate_branches(row)]
            while stack:
                if not (branch := next(stack[-1], None)):
                    stack.pop()
                elif not self._try_place_above(branch):
                    stack.append(self._iterate_branches(self._place_row(branch, branch.target)))

    def _set_main_path(self, cell_ids: list[str]) -> None:
        self._main_path = set(cell_ids)
        for cell_id in cell_ids:
            slot, link = 2 * self.column[cell_id] + 1, self._layers.straight_links.get(cell_id)
            self._upper_skyline.fill(slot, slot, self.extents[cell_id][1])
            self._upper_skyline.fill(slot + 1, slot + 1, link.label[1] if link and link.label else 0)

    def _try_place_above(self, link: Link) -> bool:
        """Route `link` above the main path if that is preferable to routing it below, and return whether it was."""
        source, target = link.source, link.target
        node_ids = {link.edge.source_node_id, link.edge.destination_node_id}
        if source == target or not node_ids <= self._main_path:
            return False
        if self._is_bottom_free(target, target, is_outgoing=False):
            return False
        if self._is_top_outgoing.get(source) is False or self._is_top_outgoing.get(target):
            return False
        self._is_top_outgoing |= {source: True, target: False}
        for cell_id in source, target:
            self._cells[cell_id].has_edge_on_top = True
            self.extents[cell_id] = self._cells[cell_id].compute_extents()
        first, last = sorted(2 * self.column[cell_id] + 1 for cell_id in node_ids)
        height = self._upper_skyline.get_depth(first, last) + _SPACING
        self._upper_skyline.fill(first, last, height + (link.label[1] if link.label else 0))
        gap = self.column[source] + (self.column[source] < self.column[target])
        self.edge_placements.append(EdgePlacement(link, self.y[source] - height, Port.ABOVE, Port.ABOVE, gap))
        return True

    def _place_labels(self, links: list[Link]) -> None:
        """Put an event's label below it, unless an edge may need to connect there."""
        in_degree, out_degree = Counter(link.target for link in links), Counter(link.source for link in links)
        for cell_id, cell in self._cells.items():
            is_gateway = cell.node.node_type == "GATEWAY"
            cell.is_label_above = (
                is_gateway or in_degree[cell_id] > 1 or out_degree[cell_id] > 1 or cell_id in self._loops
            )

    def _iterate_branches(self, row: list[str]) -> Iterator[Link]:
        """Yield the links that branch off `row`, and place the loops of each cell after its branches."""
        for cell_id in reversed(row):
            order = {event_id: index for index, event_id in enumerate(self._cells[cell_id].boundary_events)}
            straight_link = self._layers.straight_links.get(cell_id)
            branches = [link for link in self._layers.forward_links[cell_id] if link is not straight_link]
            yield from sorted(branches, key=lambda link: order.get(link.edge.source_node_id, -1))
            self._visited.add(cell_id)
            for link in self._loops.get(cell_id, ()):
                if link.source in self._visited and link.target in self._visited and not self._try_place_above(link):
                    self._place_loop(link)

    def _place_row(self, branch: Link | None, cell_id: str) -> list[str]:
        """Place the row that begins with the link `branch` or at `cell_id`, and return the IDs of its cells."""
        row: list[str] = []
        links = [branch] if branch else []
        while cell_id not in self.y:
            row.append(cell_id)
            self.y[cell_id] = 0
            if not (link := self._layers.straight_links.get(cell_id)):
                break
            links.append(link)
            cell_id = link.target
        if not row and not links:
            return row
        first, last = 2 * self.column[branch.source if branch else row[0]] + 1, 2 * self.column[cell_id] + 1
        clearances = [(2 * self.column[key] + 1, max(self.extents[key][1], _HALF_ROW_HEIGHT)) for key in row]
        clearances += [(2 * self.column[link.source] + 2, link.label[1]) for link in links if link.label]
        y = self._reserve_row(first, last, clearances)
        row_ids = set(row)
        for link in links:
            source_port = Port.SAME_ROW if link.source in row_ids else self._reserve_port(link, is_outgoing=True)
            target_port = Port.SAME_ROW if link.target in row_ids else self._reserve_port(link, is_outgoing=False)
            self.edge_placements.append(EdgePlacement(link, y, source_port, target_port, self.column[link.source] + 1))
        for key in row:
            self.y[key], self._lowest_cell_ids[self.column[key]] = y, key
            slot = 2 * self.column[key] + 1
            self._skyline.fill(slot, slot, y + max(self.extents[key][3], _HALF_ROW_HEIGHT))
        return row

    def _place_loop(self, link: Link) -> None:
        source, target = self.column[link.source], self.column[link.target]
        source_port = self._reserve_port(link, is_outgoing=True)
        target_port = Port.BESIDE if source == target else self._reserve_port(link, is_outgoing=False)
        first, last = 2 * target + (target_port is Port.BELOW), 2 * source + 1 + (source_port is Port.BESIDE)
        y = self._reserve_row(first, last, [(2 * source, link.label[1])] if link.label else [])
        self.edge_placements.append(EdgePlacement(link, y, source_port, target_port, source))

    def _reserve_row(self, first: int, last: int, clearances: list[tuple[int, float]]) -> float:
        """Reserve the highest free y from slot `first` to `last`, given (slot, height above) `clearances`."""
        depths = [self._skyline.get_depth(slot, slot) + height for slot, height in clearances]
        y = max(0, max([self._skyline.get_depth(first, last), *depths]) + _SPACING)
        self._skyline.fill(first, last, y)
        return y

    def _reserve_port(self, link: Link, *, is_outgoing: bool) -> Port:
        cell_id, node_id = link.get_endpoint(is_outgoing=is_outgoing)
        if not self._is_bottom_free(cell_id, node_id, is_outgoing=is_outgoing):
            return Port.BESIDE
        self._is_bottom_outgoing[node_id] = is_outgoing
        return Port.BELOW

    def _is_bottom_free(self, cell_id: str, node_id: str, *, is_outgoing: bool) -> bool:
        """Return whether an edge can connect below `node_id`, which is the cell's node or a boundary event of it."""
        cell = self._cells[cell_id]
        is_covered = (cell.label and not cell.is_label_above) or (node_id == cell_id and cell.boundary_events)
        is_lowest = self._lowest_cell_ids[self.column[cell_id]] == cell_id
        return is_lowest and not is_covered and self._is_bottom_outgoing.get(node_id, is_outgoing) == is_outgoing


class Skyline:
    """The occupied depth of each slot of a level. Slot `2n` is the gap before column `n`, and `2n + 1` is the column.

    `fill` merges the intervals that it covers, so a `get_depth` followed by a `fill` has a low amortized cost.
    """

    def __init__(self) -> None:
        self._starts = [-1]
        self._depths = [-inf]

    def get_depth(self, first: int, last: int) -> float:
        return max(self._depths[bisect_right(self._starts, first) - 1 : bisect_right(self._starts, last)])

    def fill(self, first: int, last: int, depth: float) -> None:
        low, high = bisect_left(self._starts, first), bisect_right(self._starts, last + 1)
        self._depths[low:high] = depth, self._depths[high - 1]
        self._starts[low:high] = first, last + 1


_CHANNEL_WIDTH = 12
_MIN_GAP = 36
_ARROW_LENGTH = 16


@dataclass(slots=True)
class _Gap:
    """The space between two columns: channels of outgoing edges, then edge labels, then channels of incoming edges."""

    outgoing: dict[str, int] = field(default_factory=dict)
    incoming: dict[str, int] = field(default_factory=dict)
    label_width: float = 0
    left: float = 0

    @property
    def label_left(self) -> float:
        return self.left + _CHANNEL_WIDTH * len(self.outgoing) + 6

    @property
    def right(self) -> float:
        incoming_width = _CHANNEL_WIDTH * len(self.incoming) + _ARROW_LENGTH
        return max(self.left + _MIN_GAP, self.label_left + self.label_width + incoming_width)

    def get_channel_x(self, node_id: str, is_outgoing: bool) -> float:
        if is_outgoing:
            return self.left + _CHANNEL_WIDTH * (1 + self.outgoing[node_id])
        return self.right - _ARROW_LENGTH - _CHANNEL_WIDTH * self.incoming[node_id]


class LevelLayout:
    """The shapes and routes of one level, which can be placed at any position."""

    def __init__(self, shapes: dict[str, Shape], routes: dict[str, Route]) -> None:
        self._shapes, self._routes = shapes, routes
        self._bounds = compute_bounds(list(shapes.values()), list(routes.values()))
        self.width, self.height = self._bounds.width, self._bounds.height

    def place_at(self, left: float, top: float, shapes: dict[str, Shape], routes: dict[str, Route]) -> None:
        dx, dy = left - self._bounds.x, top - self._bounds.y
        shapes |= {node_id: _move_shape(shape, dx, dy) for node_id, shape in self._shapes.items()}
        for edge_id, route in self._routes.items():
            points = tuple((x + dx, y + dy) for x, y in route.points)
            routes[edge_id] = Route(points=points, label=route.label and _move_box(route.label, dx, dy))


class ComputedLayout(LevelLayout):
    """The automatic layout of one level. Columns contain cells, and gaps contain edge labels and vertical segments."""

    def __init__(self, cells: dict[str, Cell], links: list[Link]) -> None:
        self._cells, self._rows = cells, RowAssignment(cells, links)
        self._gaps: defaultdict[int, _Gap] = defaultdict(_Gap)
        self._column_centers: list[float] = []
        self._position_columns()
        column, y = self._rows.column, self._rows.y
        self._shapes = {
            node_id: _move_shape(shape, self._column_centers[column[cell_id]], y[cell_id])
            for cell_id, cell in cells.items()
            for node_id, shape in cell.build_shapes().items()
        }
        routes = {p.link.edge.id: self._build_route(p) for p in self._rows.edge_placements if p.link.is_drawn}
        super().__init__(self._shapes, routes)

    def _position_columns(self) -> None:
        column = self._rows.column
        lefts, rights = defaultdict[int, float](int), defaultdict[int, float](int)
        for cell_id, (left, _, right, _) in self._rows.extents.items():
            index = column[cell_id]
            lefts[index], rights[index] = max(lefts[index], left), max(rights[index], right)
        for placement in self._rows.edge_placements:
            link = placement.link
            if placement.source_port is Port.BESIDE:
                channels = self._gaps[column[link.source] + 1].outgoing
                channels.setdefault(link.edge.source_node_id, len(channels))
            if placement.target_port is Port.BESIDE:
                channels = self._gaps[column[link.target]].incoming
                channels.setdefault(link.edge.destination_node_id, len(channels))
            if link.label:
                gap = self._gaps[placement.label_gap]
                gap.label_width = max(gap.label_width, link.label[0])
        for index in range(len(lefts)):
            self._column_centers.append(self._gaps[index].right + lefts[index])
            self._gaps[index + 1].left = self._column_centers[-1] + rights[index]

    def _build_route(self, placement: EdgePlacement) -> Route:
        link, y = placement.link, placement.y
        points = self._route_to_row(placement, is_outgoing=True)
        points += reversed(self._route_to_row(placement, is_outgoing=False))
        label = link.label and Box(self._gaps[placement.label_gap].label_left, y - link.label[1] - 4, *link.label)
        return Route(points=tuple(points), label=label)

    def _route_to_row(self, placement: EdgePlacement, *, is_outgoing: bool) -> list[Point]:
        """Return the points from the edge's source (if `is_outgoing`) or destination to the edge's row."""
        link = placement.link
        cell_id, node_id = link.get_endpoint(is_outgoing=is_outgoing)
        port, box = placement.source_port if is_outgoing else placement.target_port, self._shapes[node_id].box
        middle, bottom = box.x + box.width // 2, box.y + box.height
        side = (box.x + box.width * is_outgoing, box.y + box.height // 2)
        if port is Port.BELOW:
            return [(middle, bottom), (middle, placement.y)]
        if port is Port.ABOVE:
            return [(middle, box.y), (middle, placement.y)]
        if port is Port.SAME_ROW and node_id == cell_id:
            return [side]
        column = self._rows.column[cell_id]
        if port is Port.SAME_ROW:  # Only an invalid definition has an edge into a boundary event.
            channel = self._gaps[column].right - _ARROW_LENGTH // 2
        else:
            channel = self._gaps[column + is_outgoing].get_channel_x(node_id, is_outgoing)
        if node_id == cell_id:
            return [side, (channel, side[1]), (channel, placement.y)]
        below = self._rows.y[cell_id] + self._rows.extents[cell_id][3] + _CHANNEL_WIDTH
        return [(middle, bottom), (middle, below), (channel, below), (channel, placement.y)]


def build_elbow_route(source: Box, target: Box) -> Route:
    """Return an orthogonal route from `source` to `target` that does not avoid obstacles."""
    start = (source.x + source.width, source.y + source.height // 2)
    end = (target.x, target.y + target.height // 2)
    channel = end[0] - _ARROW_LENGTH
    return Route(points=(start, end) if start[1] == end[1] else (start, (channel, start[1]), (channel, end[1]), end))


def _move_box(box: Box, dx: float, dy: float) -> Box:
    return Box(box.x + dx, box.y + dy, box.width, box.height)


def _move_shape(shape: Shape, dx: float, dy: float) -> Shape:
    return replace(shape, box=_move_box(shape.box, dx, dy), label=shape.label and _move_box(shape.label, dx, dy))
