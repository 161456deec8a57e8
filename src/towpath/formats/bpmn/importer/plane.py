"""Reads the authored diagram from BPMN diagram interchange: shapes, routes and decorations."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from towpath.diagram.geometry import Box, Decoration, Diagram, Route, Shape
from towpath.diagram.notation import ACTIVITIES
from towpath.formats.bpmn.exporter import DECORATION_TAGS
from towpath.formats.bpmn.importer.reader import Fields, ProcessReader
from towpath.formats.bpmn.importer.xml_elements import XmlElement

_KINDS = {tag: kind for kind, tag in DECORATION_TAGS.items()}
_DATA_ASSOCIATIONS = ("dataInputAssociation", "dataOutputAssociation")


class PlaneIndex:
    """An index of the shapes and edges on all planes of a file."""

    def __init__(self, root: XmlElement, imported_ids: set[str]) -> None:
        self.imported_ids = imported_ids
        self.di_elements: defaultdict[str, dict[XmlElement, XmlElement]] = defaultdict(dict)
        """For each element ID, its `BPMNShape` or `BPMNEdge` on each plane."""
        self.collaboration_elements: defaultdict[XmlElement, list[XmlElement]] = defaultdict(list)
        """For each plane, the pools and artifacts that belong to a collaboration instead of a process."""
        for diagram in root.find_all("di:BPMNDiagram"):
            for plane in diagram.find_all("di:BPMNPlane"):
                for item in plane.children:
                    self.di_elements[item.get_reference("bpmnElement")].setdefault(plane, item)
        self.elements_without_di: list[XmlElement] = []
        for collaboration in root.find_all("collaboration"):
            for element in collaboration.find_all(*_KINDS):
                if not self.di_elements[element.id]:
                    self.elements_without_di.append(element)
                for plane in self.di_elements[element.id]:
                    self.collaboration_elements[plane].append(element)


def read_diagram(
    reader: ProcessReader, planes: PlaneIndex, nodes: dict[str, XmlElement], flows: dict[str, XmlElement]
) -> Diagram | None:
    """Read the plane with the most top-level nodes. Other planes show the content of collapsed subprocesses."""
    top_level_ids = (element.id for element in nodes.values() if element.parent is reader.process)
    node_counts = Counter(plane for node_id in top_level_ids for plane in planes.di_elements[node_id])
    if not node_counts:
        return None
    plane = _PlaneReader(reader, planes, node_counts.most_common(1)[0][0])
    shapes = {key: shape for key, element in nodes.items() if (shape := plane.read_shape(element))}
    routes = {key: route for key, element in flows.items() if (route := plane.read_route(element))}
    return Diagram(shapes=shapes, routes=routes, decorations=plane.read_decorations({*shapes, *routes}))


class _PlaneReader:
    def __init__(self, reader: ProcessReader, planes: PlaneIndex, plane: XmlElement) -> None:
        self.reader, self.planes, self.plane = reader, planes, plane

    def _find_di(self, element: XmlElement) -> XmlElement | None:
        return self.planes.di_elements[element.id].get(self.plane) if element.id else None

    def read_shape(self, element: XmlElement) -> Shape | None:
        if (di_element := self._find_di(element)) is None or (box := _read_box(di_element)) is None:
            return None
        collapsed, label = not di_element.get_boolean("isExpanded", True), self._read_label(element, di_element)
        if not self.reader.was_exported(element):
            collapsed = element.tag == "subProcess" and (collapsed or not any(map(self._find_di, element.children)))
            label = None if element.tag in (*ACTIVITIES, "participant", "lane", "textAnnotation") else label
        return Shape(box=box, label=label, collapsed=collapsed)

    def read_route(self, element: XmlElement) -> Route | None:
        if (di_element := self._find_di(element)) is None:
            return None
        waypoints = (_read_numbers(item, "x", "y") for item in di_element.find_all("di:waypoint"))
        points = tuple((x, y) for x, y in filter(None, waypoints))
        return Route(points=points, label=self._read_label(element, di_element)) if len(points) > 1 else None

    def _read_label(self, element: XmlElement, di_element: XmlElement) -> Box | None:
        box = next(map(_read_box, di_element.find_all("di:BPMNLabel")), None)
        is_used = box and box.width > 0 and box.height > 0 and element.attributes.get("name", element.tag == "group")
        return box if is_used or self.reader.was_exported(element) else None

    def read_decorations(self, visible_ids: set[str]) -> tuple[Decoration, ...]:
        elements = sorted(self._find_decoration_elements(), key=self.reader.get_order)
        decorations = [item for item in map(self._read_decoration, elements) if item]
        known_ids = visible_ids | {item.id for item in decorations}
        associations = [item for item in decorations if item.kind == "association" and not self.reader.is_export]
        dangling = [item for item in associations if not known_ids.issuperset(item.members)]
        # An annotation that is associated only with elements of another process belongs to that process.
        annotation_ids = {item.id for item in decorations if item.kind == "annotation"}
        excluded_ids = {end for item in dangling for end in item.members if end in annotation_ids}
        excluded_ids -= {end for item in associations if known_ids.issuperset(item.members) for end in item.members}
        excluded_ids |= {item.id for item in dangling}
        return tuple(item for item in decorations if item.id not in excluded_ids)

    def _find_decoration_elements(self) -> Iterator[XmlElement]:
        reader = self.reader
        other_process_ids = self.planes.imported_ids - {reader.process.id}
        for element in self.planes.collaboration_elements[self.plane]:
            if element.get_reference("processRef") not in other_process_ids:
                yield element
        yield from filter(reader.was_exported, self.planes.elements_without_di)
        for element in reader.process.walk():
            if element.tag in (*_KINDS, *_DATA_ASSOCIATIONS) and (
                self._find_di(element) or reader.was_exported(element)
            ):
                yield element

    def _read_decoration(self, element: XmlElement) -> Decoration | None:
        reader, kind, di_element = self.reader, _KINDS.get(element.tag, "association"), self._find_di(element)
        text = reader.decode_text(self._read_text(element))
        fields: Fields = {"kind": kind, "id": reader.decode_id(element.id), "text": text}
        parent = element.parent.parent if kind == "lane" and element.parent else element.parent
        if parent and parent.tag in ("lane", "subProcess") and element.tag not in _DATA_ASSOCIATIONS:
            fields["parent"] = reader.decode_id(parent.id)
        if kind in ("pool", "lane") and di_element:
            fields["vertical"] = not di_element.get_boolean("isHorizontal", True)
        fields["members"] = [reader.decode_id(key) for key in _read_member_ids(element)]
        fields["route" if kind == "association" else "shape"] = msgspec.to_builtins(
            self.read_route(element) if kind == "association" else self.read_shape(element)
        )
        try:
            return msgspec.convert(fields | reader.read_fields(element), Decoration)
        except msgspec.ValidationError as error:
            reader.reject(element, f"has a malformed <towpath:fields>: {error}. Remove it.")
            return None

    def _read_text(self, element: XmlElement) -> str:
        if element.tag == "group":
            value = self.reader.elements_by_id.get(element.get_reference("categoryValueRef"))
            return value.attributes.get("value", "") if value else ""
        return next((item.text for item in element.find_all("text")), element.attributes.get("name", ""))


def _read_member_ids(element: XmlElement) -> list[str]:
    if element.tag == "association":
        return [element.get_reference("sourceRef"), element.get_reference("targetRef")]
    if element.tag in _DATA_ASSOCIATIONS and element.parent:
        if element.tag == "dataInputAssociation":
            return [element.read_text("sourceRef"), element.parent.id]
        return [element.parent.id, element.read_text("targetRef")]
    return [item.text.strip() for item in element.find_all("flowNodeRef")]


def _read_box(parent: XmlElement) -> Box | None:
    values = next((_read_numbers(item, "x", "y", "width", "height") for item in parent.find_all("di:Bounds")), None)
    return Box(*values) if values else None


def _read_numbers(element: XmlElement, *names: str) -> list[float] | None:
    """Return `None` for invalid coordinates. They cause an automatic layout instead of a rejection."""
    try:
        numbers = [float(element.get(name)) for name in names]
    except ValueError:
        return None
    return numbers if all(map(math.isfinite, numbers)) else None
