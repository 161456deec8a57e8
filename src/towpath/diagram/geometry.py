"""The geometry of a diagram, shared by rendering, BPMN export and BPMN import. The y axis points down."""

from typing import Literal

from towpath.model.base import Record

type Point = tuple[float, float]


class Box(Record, frozen=True):
    x: float
    y: float
    width: float
    height: float


class Shape(Record, frozen=True, kw_only=True):
    box: Box
    label: Box | None = None
    """The bounds of the label of an event or gateway, which is drawn outside the shape."""
    collapsed: bool = False
    """Whether this is a SCOPE whose children are not drawn."""


class Route(Record, frozen=True, kw_only=True):
    points: tuple[Point, ...]
    label: Box | None = None


class Decoration(Record, frozen=True, kw_only=True):
    """A diagram element without execution semantics, such as a pool or a text annotation."""

    kind: Literal["pool", "lane", "annotation", "group", "dataObject", "dataStore", "association"]
    id: str
    text: str = ""
    shape: Shape | None = None
    route: Route | None = None
    parent: str | None = None
    """The ID of the enclosing lane or SCOPE."""
    members: tuple[str, ...] = ()
    """The IDs of the nodes in a lane, or of the source and target of an association."""
    vertical: bool = False


class Diagram(Record, frozen=True, kw_only=True):
    """The shapes and routes of a definition. An authored diagram is stored in the definition's `metadata.diagram`."""

    shapes: dict[str, Shape]
    """The shapes by node ID."""
    routes: dict[str, Route]
    """The routes by edge ID. The edge between two link events has no route."""
    decorations: tuple[Decoration, ...] = ()

    def list_shapes(self) -> list[Shape]:
        return [*self.shapes.values(), *(item.shape for item in self.decorations if item.shape)]

    def list_routes(self) -> list[Route]:
        return [*self.routes.values(), *(item.route for item in self.decorations if item.route)]


def get_center(box: Box) -> Point:
    return box.x + box.width / 2, box.y + box.height / 2


def compute_bounds(shapes: list[Shape], routes: list[Route]) -> Box:
    """Return the smallest box that contains `shapes`, `routes` and their labels."""
    boxes = [box for shape in shapes for box in (shape.box, shape.label) if box]
    boxes += [route.label for route in routes if route.label]
    points = [point for route in routes for point in route.points]
    points += [corner for box in boxes for corner in ((box.x, box.y), (box.x + box.width, box.y + box.height))]
    x_values, y_values = zip(*points or [(0, 0)], strict=True)
    return Box(min(x_values), min(y_values), max(x_values) - min(x_values), max(y_values) - min(y_values))
