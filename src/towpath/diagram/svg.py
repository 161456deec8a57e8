"""Renders a diagram and its overlays as an SVG document in BPMN notation.

Shapes inherit their stroke and fill from the group that they are added to. Only presentation attributes are used, which
any content security policy allows.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import atan2, cos, degrees, pi, sin

from lxml import etree

from towpath._util.text import sanitize_text
from towpath.diagram.geometry import Box, Decoration, Point, Route, Shape, compute_bounds, get_center
from towpath.diagram.layout import TASK_PADDING, Levels, build_diagram
from towpath.diagram.notation import THROW, get_edge_label, get_element_tag, get_event_kind, get_node_label
from towpath.diagram.overlays import Overlays
from towpath.diagram.text import LABEL_LINES, LABEL_WIDTH, LINE_HEIGHT, escape_for_xml, measure_text, wrap_text
from towpath.expressions.jsonlogic.formatting import humanize_json_logic
from towpath.model.definition import WorkflowDefinitionDraft, WorkflowEdge
from towpath.model.nodes import EventNode, StartNode, WorkflowNode, is_event_subprocess

Element = etree._Element

NAMESPACE = "http://www.w3.org/2000/svg"
FOREGROUND, BACKGROUND, MUTED = "#22272e", "#ffffff", "#6e7781"
GREEN, BLUE, RED = "#1a7f37", "#0969da", "#cf222e"
TINTS = {GREEN: "#e3f7e8", BLUE: "#ddeeff", RED: "#ffebe9"}


def format_number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")


def add_child(parent: Element, tag: str, **attributes: str | float | None) -> Element:
    """Append a child element. ``stroke_width=2`` becomes ``stroke-width="2"``, and `None` omits the attribute."""
    serialized = {
        name.replace("_", "-"): value if isinstance(value, str) else format_number(value)
        for name, value in attributes.items()
        if value is not None
    }
    return etree.SubElement(parent, f"{{{NAMESPACE}}}{tag}", serialized)


def add_rect(parent: Element, box: Box, **attributes: str | float | None) -> None:
    add_child(parent, "rect", x=box.x, y=box.y, width=box.width, height=box.height, **attributes)


def add_path(parent: Element, path_data: str, **attributes: str | float | None) -> None:
    add_child(parent, "path", d=path_data, **attributes)


def format_path(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{format_number(x)} {format_number(y)}" for x, y in points)


def format_transform(x: float, y: float, scale: float = 1) -> str:
    return f"translate({format_number(x)} {format_number(y)})" + ("" if scale == 1 else f" scale({scale:.2f})")


def add_tooltip(parent: Element, texts: Iterable[str | None]) -> None:
    lines = [line for text in dict.fromkeys(texts) if text for line in sanitize_text(text, 1000).split("\n")]
    add_child(parent, "title").text = "\n".join(map(escape_for_xml, lines))


def add_text_lines(
    parent: Element, lines: Sequence[str], x: float, top: float, anchor: str | None = None, fill: str = FOREGROUND
) -> None:
    for row, line in enumerate(lines):
        y = top + LINE_HEIGHT * row + 11
        add_child(parent, "text", x=x, y=y, fill=fill, stroke="none", text_anchor=anchor).text = line


def add_centered_text(parent: Element, text: str, box: Box) -> None:
    lines = wrap_text(text, box.width, max(1, int(box.height // LINE_HEIGHT)))
    x, y = get_center(box)
    add_text_lines(parent, lines, x, y - LINE_HEIGHT * len(lines) / 2)


def add_label(parent: Element, text: str, box: Box) -> Box:
    """Draw an external label and return its actual bounds, which can exceed an authored `box`."""
    lines = wrap_text(text, max(box.width, LABEL_WIDTH), max(LABEL_LINES, int(box.height // LINE_HEIGHT)))
    x, width = get_center(box)[0], max(map(measure_text, lines), default=0)
    add_text_lines(parent, lines, x, box.y)
    return Box(x - width / 2, box.y, width, LINE_HEIGHT * len(lines))


def get_label_box_below(box: Box) -> Box:
    return Box(get_center(box)[0] - LABEL_WIDTH / 2, box.y + box.height + 5, LABEL_WIDTH, LINE_HEIGHT)


def add_badge(parent: Element, text: str, x: float, y: float, color: str) -> None:
    width = max(20, measure_text(text) + 12)
    badge = add_child(parent, "g", font_weight="bold")
    add_rect(badge, Box(x - width / 2, y - 10, width, 20), rx=10, fill=color, stroke=BACKGROUND)
    add_text_lines(badge, [text], x, y - 7, fill=BACKGROUND)


_HEADER_HEIGHT = 30


def _format_circle(radius: float, y: float = 0) -> str:
    return f"M{-radius} {y}a{radius} {radius} 0 1 0 {2 * radius} 0a{radius} {radius} 0 1 0 {-2 * radius} 0Z"


def _format_polygon(radii: list[float]) -> str:
    angle = 2 * pi / len(radii)
    return format_path((radius * sin(n * angle), -radius * cos(n * angle)) for n, radius in enumerate(radii)) + "Z"


_ENVELOPE = "M-9 -6.5H9V6.5H-9Z", "M-9 -6.5L0 1L9 -6.5"

# Icons are SVG paths around the origin: an outline, which is filled for a throwing event, and the inner lines.
_EVENT_ICONS = {
    "message": _ENVELOPE,
    "signal": ("M0 -10L9 6H-9Z", ""),
    "timer": (_format_circle(11), "M2.5 -7L0 0H5M0 -11v2M0 11v-2M-11 0h2M11 0h-2"),
    "error": ("M-8 8L-3.5 -8L2.5 1L8 -8L3.5 8L-2.5 -1Z", ""),
    "escalation": ("M0 -10L7 8L0 1.5L-7 8Z", ""),
    "terminate": (_format_circle(11), ""),
    "link": ("M-8 -3.5H2V-8L9 0L2 8V3.5H-8Z", ""),
}

_TASK_ICONS = {
    "serviceTask": (_format_polygon([8, 8, 5.6, 5.6] * 8), _format_circle(2.5)),
    "userTask": ("M-7 8V5Q-7 0 0 0Q7 0 7 5V8Z" + _format_circle(3.8, -4), "M-4 8V5M4 8V5"),
    "receiveTask": _ENVELOPE,
    "sendTask": _ENVELOPE,
    "scriptTask": ("M-4 -8H7C0 -3 10 3 4 8H-7C0 3 -10 -3 -4 -8Z", "M-3 -4H2M-2 0H3M-2 4H3"),
    "businessRuleTask": ("M-9 -6H9V7H-9Z", "M-9 -2H9M-9 2.5H9M-4 -2V7"),
    "manualTask": ("M-9 -2L-4 -7H0L-2 -4H9V-1H8V2H7V5H5V7H-6L-9 5Z", "M1 -1H8M1 2H7M1 5H5"),
}

# Each value is a path and its stroke width.
_GATEWAY_ICONS = {
    "exclusiveGateway": ("M-8 -8L8 8M8 -8L-8 8", 4),
    "parallelGateway": ("M0 -12V12M-12 0H12", 4),
    "inclusiveGateway": (_format_circle(11), 2.5),
    "eventBasedGateway": (_format_circle(14) + _format_circle(11.5) + _format_polygon([8] * 5), 1),
}

_PARALLEL_MARKER = "M-4 -6V6M0 -6V6M4 -6V6"
_SEQUENTIAL_MARKER = "M-6 -4H6M-6 0H6M-6 4H6"
_COLLAPSED_MARKER = "M-7 -7H7V7H-7ZM0 -4V4M-4 0H4"


def add_event(group: Element, box: Box, node: WorkflowNode, tag: str, event_kind: str | None) -> None:
    (x, y), radius = get_center(box), min(box.width, box.height) / 2
    is_non_interrupting = (isinstance(node, StartNode) and not node.config.interrupting) or (
        tag == "boundaryEvent" and isinstance(node, EventNode) and not node.interrupts
    )
    dashes = "5 3" if is_non_interrupting else None
    width = {"startEvent": 1.5, "endEvent": 4}.get(tag, 1.2)
    add_child(group, "circle", cx=x, cy=y, r=radius, stroke_width=width, stroke_dasharray=dashes)
    if tag not in ("startEvent", "endEvent"):
        add_child(group, "circle", cx=x, cy=y, r=radius * 5 / 6, stroke_width=width, stroke_dasharray=dashes)
    if event_kind:
        _add_icon(
            group, _EVENT_ICONS[event_kind], format_transform(x, y, radius / 18), filled=tag in (THROW, "endEvent")
        )


def add_gateway(group: Element, box: Box, tag: str) -> None:
    x, y = get_center(box)
    corners = [(x, box.y), (box.x + box.width, y), (x, box.y + box.height), (box.x, y)]
    add_path(group, format_path(corners) + "Z")
    marker, width = _GATEWAY_ICONS[tag]
    scale = min(box.width, box.height) / 50
    add_path(group, marker, transform=format_transform(x, y, scale), fill="none", stroke_width=width)


def add_activity(
    group: Element, box: Box, node: WorkflowNode, tag: str, text: str, is_expanded: bool, boundary_events: list[Box]
) -> None:
    border = {"stroke_dasharray": "0.1 4", "stroke_linecap": "round"} if is_event_subprocess(node) else {}
    width = 4 if tag == "callActivity" else 2 if border else None
    add_rect(group, box, rx=10, stroke_width=width, fill="none" if is_expanded else None, **border)
    if tag in _TASK_ICONS:
        _add_icon(group, _TASK_ICONS[tag], format_transform(box.x + 14, box.y + 13, 0.9), filled=tag == "sendTask")
    if is_expanded:
        add_text_lines(group, wrap_text(text, box.width - 24, 1), box.x + 12, box.y + 7, "start")
    else:
        add_centered_text(
            group, text, Box(box.x + TASK_PADDING, box.y + 4, box.width - 2 * TASK_PADDING, box.height - 8)
        )

    markers = [(_COLLAPSED_MARKER, 1.2)] if tag in ("callActivity", "subProcess") and not is_expanded else []
    if multi_instance := node.multi_instance:
        markers.insert(0, (_SEQUENTIAL_MARKER if multi_instance.sequential else _PARALLEL_MARKER, 2))
    middle, half, y = get_center(box)[0], 9 * len(markers), box.y + box.height - 11
    left, right = middle - half, middle + half - 2
    if any(event.x < right and left < event.x + event.width and event.y < y for event in boundary_events):
        y = box.y + 11  # A boundary event would cover the markers at the bottom.
    for index, (marker, marker_width) in enumerate(markers):
        add_path(group, marker, transform=format_transform(left + 9 + 18 * index, y), stroke_width=marker_width)


def _add_icon(group: Element, icon: tuple[str, str], transform: str, *, filled: bool) -> None:
    outline, lines = icon
    inner = add_child(group, "g", transform=transform, stroke_width=1.2)
    add_path(inner, outline, fill=group.get("stroke") if filled else None)
    if lines:
        add_path(inner, lines, fill="none", stroke=group.get("fill") if filled else None)


def add_flow(group: Element, points: Sequence[Point]) -> None:
    """Draw a line and its arrowhead, which is a path because the IDs of SVG markers would collide in a page."""
    add_path(group, format_path(points), fill="none")
    add_path(group, "M1 0L10 -4V4Z", transform=_format_rotation(points[-1], points[-2]), fill=group.get("stroke"))


def add_default_slash(group: Element, start: Point, next_point: Point) -> None:
    add_path(group, "M7 5L13 -5", transform=_format_rotation(start, next_point))


def add_condition_diamond(group: Element, start: Point, next_point: Point) -> None:
    add_path(group, "M0 0L7 -4.5L14 0L7 4.5Z", transform=_format_rotation(start, next_point), fill=BACKGROUND)


def _format_rotation(point: Point, other: Point) -> str:
    angle = degrees(atan2(other[1] - point[1], other[0] - point[0]))
    return f"{format_transform(*point)} rotate({format_number(angle)})"


def add_decoration(parent: Element, decoration: Decoration) -> Box | None:
    """Draw `decoration`, and return the bounds of its external label if it has one."""
    group = add_child(parent, "g", fill="none", stroke_width=1.2)
    kind, text, shape = decoration.kind, decoration.text, decoration.shape
    if text:
        add_tooltip(group, [text])
    if decoration.route:
        add_path(group, format_path(decoration.route.points), stroke_dasharray="1 5", stroke_linecap="round")
    if shape is None:
        return None
    box = shape.box
    left, top, right, bottom = box.x, box.y, box.x + box.width, box.y + box.height
    if kind in ("pool", "lane"):
        _add_pool_or_lane(group, decoration, box)
    elif kind == "annotation":
        add_path(group, format_path([(left + 10, top), (left, top), (left, bottom), (left + 10, bottom)]))
        lines = wrap_text(text, max(box.width - 8, 20), max(1, int(box.height // LINE_HEIGHT)))
        add_text_lines(group, lines, left + 5, top + (box.height - LINE_HEIGHT * len(lines)) / 2, "start")
    elif kind == "group":
        add_rect(group, box, rx=10, stroke=MUTED, stroke_dasharray="8 4 1 4")
        return add_label(group, text, shape.label or Box(left, top + 5, box.width, LINE_HEIGHT))
    elif kind == "dataObject":
        fold = [(right - 12, top), (right, top + 12)]
        add_path(group, format_path([(left, top), *fold, (right, bottom), (left, bottom)]) + "Z")
        add_path(group, format_path([fold[0], (right - 12, top + 12), fold[1]]))
    elif kind == "dataStore":
        arc = f"a{box.width / 2} 6 0 0 0"
        rims = "".join(f"M0 {y}{arc} {box.width} 0" for y in (6, 10, 14))
        body = f"M0 6V{box.height - 6}{arc} {box.width} 0V6{arc} {-box.width} 0"
        add_path(group, body + rims, transform=format_transform(left, top))
    return add_label(group, text, shape.label or get_label_box_below(box)) if kind.startswith("data") else None


def _add_pool_or_lane(group: Element, decoration: Decoration, box: Box) -> None:
    add_rect(group, box)
    if decoration.vertical:
        transform, length = format_transform(box.x, box.y), box.width
    else:
        transform, length = f"{format_transform(box.x, box.y + box.height)} rotate(-90)", box.height
    header = add_child(group, "g", transform=transform)
    if decoration.kind == "pool":
        add_path(header, format_path([(0, _HEADER_HEIGHT), (length, _HEADER_HEIGHT)]))
    add_centered_text(header, decoration.text, Box(0, 0, length, _HEADER_HEIGHT))


_MARGIN = 24
_MAX_LISTED_ERRORS = 50


class SvgRenderer:
    def __init__(self, draft: WorkflowDefinitionDraft, overlays: Overlays) -> None:
        self._draft, self._overlays = draft, overlays
        self._diagram, self._levels = build_diagram(draft), Levels(draft)
        self._source_ids = {edge.source_node_id for edge in draft.edges}
        self._route_counts_by_start = Counter(route.points[0] for route in self._diagram.routes.values())
        self._extra_boxes: list[Box | None] = []
        """Boxes outside the diagram's own geometry that the view box must include."""

    def render(self) -> str:
        draft, overlays = self._draft, self._overlays
        root = etree.Element(f"{{{NAMESPACE}}}svg", nsmap={None: NAMESPACE})  # type: ignore[dict-item]
        add_tooltip(root, [draft.name or draft.id])
        # An opaque background keeps the diagram legible on a dark page.
        background = add_child(root, "g", fill=BACKGROUND)
        content = add_child(
            root, "g", stroke=FOREGROUND, stroke_width=1.5, stroke_linejoin="round", text_anchor="middle"
        )
        self._extra_boxes += [add_decoration(content, decoration) for decoration in self._diagram.decorations]
        edges, nodes = add_child(content, "g"), add_child(content, "g")
        # Highlighted edges are drawn last, so that they are visible where routes overlap.
        for edge in sorted(draft.edges, key=lambda edge: edge.id in overlays.taken or edge.id in overlays.edge_errors):
            self._add_edge(edges, edge)
        for scope_id in self._levels.scope_ids:
            for node_id in self._levels.list_node_ids(scope_id):
                if node_id in self._diagram.shapes:
                    self._add_node(nodes, node_id, self._diagram.shapes[node_id])
        self._add_error_list(content)

        inner = self._compute_bounds()
        box = Box(inner.x - _MARGIN, inner.y - _MARGIN, inner.width + 2 * _MARGIN, inner.height + 2 * _MARGIN)
        add_rect(background, box, rx=8)
        x, y, width, height = map(format_number, (box.x, box.y, box.width, box.height))
        root.attrib.update({"width": width, "height": height, "viewBox": f"{x} {y} {width} {height}", "role": "img"})
        root.attrib.update({"font-family": "Arial, Helvetica, sans-serif", "font-size": "12"})
        return etree.tostring(root, encoding="unicode", pretty_print=True)

    def _add_node(self, parent: Element, node_id: str, shape: Shape) -> None:
        node, overlays, box = self._draft.nodes[node_id], self._overlays, shape.box
        errors = overlays.node_errors.get(node_id, [])
        incidents, tokens = overlays.incidents[node_id], overlays.tokens[node_id]
        states = {"error": errors, "incident": incidents, "live": tokens, "visited": node_id in overlays.visited}
        color = RED if errors or incidents else BLUE if tokens else GREEN if node_id in overlays.visited else FOREGROUND
        group = add_child(
            parent,
            "g",
            data_node_id=escape_for_xml(node_id),
            data_marks=" ".join(state for state, is_set in states.items() if is_set) or None,
            stroke=color,
            fill=TINTS.get(color, BACKGROUND),
        )
        text, has_outgoing = get_node_label(node), node_id in self._source_ids
        causes = list(overlays.incident_causes.get(node_id, ()))[:5]
        add_tooltip(
            group, [text, f"{node.node_type} {node_id}", node.description, *causes, *self._format_errors(errors)]
        )

        tag = get_element_tag(node, has_outgoing=has_outgoing)
        inset = 0.0
        if tag.endswith(("Event", "Gateway")):
            if tag.endswith("Event"):
                add_event(group, box, node, tag, get_event_kind(node, has_outgoing=has_outgoing))
            else:
                add_gateway(group, box, tag)
                inset = box.width / 8
            self._extra_boxes.append(add_label(group, text, shape.label or get_label_box_below(box)))
        else:
            is_expanded = bool(self._levels.members.get(node_id)) and not shape.collapsed
            boundary_events = [self._diagram.shapes[event_id].box for event_id in self._levels.boundary_events[node_id]]
            add_activity(group, box, node, tag, text, is_expanded, boundary_events)
            if is_event_subprocess(node) and not is_expanded:
                # BPMN shows the start event in the corner of a collapsed event subprocess.
                corner = Box(box.x + 5, box.y + 5, 20, 20)
                for child in (self._draft.nodes[child_id] for child_id in self._levels.members.get(node_id, ())):
                    if isinstance(child, StartNode):
                        add_event(group, corner, child, "startEvent", get_event_kind(child))

        right, top = box.x + box.width - inset, box.y + inset + 3
        if tokens:
            add_badge(group, f"{tokens:,}", right, top, BLUE)
        if errors or incidents:
            badge = _format_error_numbers(errors) if errors else "!" if incidents == 1 else f"! {incidents:,}"
            add_badge(group, badge, box.x + inset if tokens else right, top, RED)

    def _add_edge(self, parent: Element, edge: WorkflowEdge) -> None:
        route = self._diagram.routes.get(edge.id) or self._build_dangling_route(edge)
        if route is None:
            return
        errors, is_taken = self._overlays.edge_errors.get(edge.id, []), edge.id in self._overlays.taken
        group = add_child(
            parent,
            "g",
            data_edge_id=escape_for_xml(edge.id),
            data_marks="error" if errors else "taken" if is_taken else None,
            stroke=RED if errors else GREEN if is_taken else FOREGROUND,
            stroke_width=2.2 if errors or is_taken else None,
        )
        text, points = get_edge_label(edge), route.points
        condition = None if edge.condition is None else humanize_json_logic(edge.condition)
        add_tooltip(group, [text, condition, edge.id, edge.description, *self._format_errors(errors)])
        add_flow(group, points)
        # If several edges start at one point, the marker goes after the first bend, where they separate.
        start = points[1:3] if len(points) > 2 and self._route_counts_by_start[points[0]] > 1 else points[:2]
        source = self._draft.nodes.get(edge.source_node_id)
        if edge.is_default:
            add_default_slash(group, *start)
        elif condition and source and source.node_type not in ("GATEWAY", "EVENT", "START"):
            add_condition_diamond(group, *start)
        (x1, y1), (x2, y2) = points[len(points) // 2 - 1 : len(points) // 2 + 1]
        x, y = (x1 + x2) / 2, (y1 + y2) / 2
        if text and edge.id in self._diagram.routes:
            self._extra_boxes.append(add_label(group, text, route.label or Box(x, y + 4, 0, LINE_HEIGHT)))
        if errors:
            add_badge(group, _format_error_numbers(errors), x, y + 11 * (y1 == y2), RED)

    def _build_dangling_route(self, edge: WorkflowEdge) -> Route | None:
        """Return a short diagonal route for an edge whose source or destination does not exist."""
        source, destination = edge.source_node_id, edge.destination_node_id
        shape = self._diagram.shapes.get(source) or self._diagram.shapes.get(destination)
        if shape is None or (source in self._draft.nodes and destination in self._draft.nodes):
            return None
        box, direction = shape.box, 1 if source in self._draft.nodes else -1
        x, y = get_center(box)
        x += direction * box.width / 2
        self._extra_boxes.append(Box(x + 30 * direction, y + 44, 0, 0))
        return Route(points=((x, y), (x + 30 * direction, y + 44))[::direction])

    def _format_errors(self, numbers: list[int]) -> list[str]:
        errors = self._overlays.errors
        return [f"{errors[number - 1].code}: {errors[number - 1].message}" for number in numbers]

    def _add_error_list(self, parent: Element) -> None:
        count = len(self._overlays.errors)
        if not count:
            return
        box = self._compute_bounds()
        y, width = box.y + box.height + _MARGIN, min(max(box.width, 600), 1000)
        for number, text in enumerate(self._format_errors(list(range(1, min(count, _MAX_LISTED_ERRORS) + 1))), 1):
            lines = wrap_text(text, width - 30, 6)
            add_badge(parent, str(number), box.x + 10, y + 7, RED)
            add_text_lines(parent, lines, box.x + 30, y, "start")
            y += LINE_HEIGHT * len(lines) + 10
        if count > _MAX_LISTED_ERRORS:
            add_text_lines(parent, [f"and {count - _MAX_LISTED_ERRORS:,} more"], box.x + 30, y, "start")
        self._extra_boxes.append(Box(box.x, y, width, 0))

    def _compute_bounds(self) -> Box:
        extras = [Shape(box=box) for box in self._extra_boxes if box]
        return compute_bounds(self._diagram.list_shapes() + extras, self._diagram.list_routes())


def _format_error_numbers(numbers: list[int]) -> str:
    return ",".join(map(str, numbers[:2])) + "…" * (len(numbers) > 2)
