"""An XML tree that records which elements and attributes were read, so that the others can be reported."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from lxml import etree

from towpath._util.json_documents import InvalidDocument, describe_excess_nodes, describe_oversized_document
from towpath._util.limits import Limits
from towpath.formats.bpmn import extension

_PREFIXES = {
    "http://www.omg.org/spec/BPMN/20100524/MODEL": "",
    "http://www.omg.org/spec/BPMN/20100524/DI": "di:",
    "http://www.omg.org/spec/DD/20100524/DC": "di:",
    "http://www.omg.org/spec/DD/20100524/DI": "di:",
    "http://camunda.org/schema/zeebe/1.0": "zeebe:",
    "http://camunda.org/schema/1.0/bpmn": "camunda:",
    # The predecessors and forks of Camunda 7 use the same names in their own namespaces.
    "http://activiti.org/bpmn": "camunda:",
    "http://flowable.org/bpmn": "camunda:",
    "http://operaton.org/schema/1.0/bpmn": "camunda:",
    "http://www.camunda.com/fox": "camunda:",
    "http://www.operaton.com/fox": "camunda:",
    "http://camunda.org/schema/modeler/1.0": "modeler:",
    "http://operaton.org/schema/modeler/1.0": "modeler:",
    extension.NAMESPACE: "towpath:",
}
_MAX_ATTRIBUTES = 1_000


class XmlElement:
    """An element. Names have the prefix from `_PREFIXES`, or the form `{uri}name` if the namespace is unknown."""

    def __init__(self, element: etree._Element, parent: XmlElement | None) -> None:
        self.tag, self.parent, self.line = _shorten_name(str(element.tag)), parent, element.sourceline
        if len(element.attrib) > _MAX_ATTRIBUTES:  # lxml takes quadratic time to list them.
            raise InvalidDocument(f"an element has more than {_MAX_ATTRIBUTES:,} attributes", f"line {self.line}")
        self.attributes = {_shorten_name(str(key)): str(value) for key, value in element.items()}
        self.id = self.attributes.get("id", "").strip()
        self.text = element.text or ""
        self.children: list[XmlElement] = []
        self.unread = set(self.attributes)
        self.is_read = False
        self.declared_prefixes = () if parent else {_PREFIXES.get(uri) for uri in element.nsmap.values()}
        """On the root element, the prefixes from `_PREFIXES` of the namespaces that the file declares."""

    @property
    def is_event_subprocess(self) -> bool:
        return self.tag == "subProcess" and self.attributes.get("triggeredByEvent", "").strip() in ("true", "1")

    @property
    def starts_event_subprocess(self) -> bool:
        return self.tag == "startEvent" and self.parent is not None and self.parent.is_event_subprocess

    def get(self, name: str) -> str:
        """Mark the attribute `name` as read, and return its stripped value, or "" if it is absent."""
        self.unread.discard(name)
        return self.attributes.get(name, "").strip()

    def get_boolean(self, name: str, default: bool = False) -> bool:
        """Return a boolean attribute. An invalid value is left unread, so that it is rejected later."""
        value = self.get(name).lower()
        if value not in ("", "true", "1", "false", "0"):
            self.unread.add(name)
        return value in ("true", "1") if value else default

    def get_reference(self, name: str) -> str:
        """Return the ID in the attribute `name`, without the namespace prefix that BPMN allows."""
        return self.get(name).rpartition(":")[2]

    def find_all(self, *tags: str) -> list[XmlElement]:
        """Return the children with one of `tags`, without marking them as read."""
        return [child for child in self.children if child.tag in tags]

    def read_all(self, *tags: str) -> list[XmlElement]:
        children = self.find_all(*tags)
        for child in children:
            child.is_read = True
        return children

    def read_first(self, *tags: str) -> XmlElement | None:
        """Mark the first child with one of `tags` as read, and return it. Further matches are left unread."""
        for child in self.find_all(*tags):
            child.is_read = True
            return child
        return None

    def read_text(self, tag: str) -> str:
        child = self.read_first(tag)
        return child.text.strip() if child else ""

    def find_used_prefixes(self) -> set[str]:
        """Return the prefixes of the tags and attributes of this element and its descendants."""
        return {name.partition(":")[0] for element in self.walk() for name in (element.tag, *element.attributes)}

    def walk(self) -> Iterator[XmlElement]:
        """Yield this element and its descendants in document order."""
        pending = [self]
        while pending:
            yield (element := pending.pop())
            pending += reversed(element.children)


def parse_xml(data: bytes, limits: Limits, node_tags: Iterable[str]) -> XmlElement:
    """Parse a BPMN file. The children of `extensionElements` become direct children of its parent.

    The elements with `node_tags` are counted first, so that a process above the node limit is rejected quickly.
    """
    if len(data) > limits.definition_bytes:
        raise InvalidDocument(describe_oversized_document(limits))
    if not data.strip():
        raise InvalidDocument("the document is empty")
    # libxml2 itself rejects more than 256 levels.
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        document = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise InvalidDocument(f"not XML that can be read: {error.msg}") from None
    if document.getroottree().docinfo.internalDTD is not None:
        raise InvalidDocument("a BPMN file must not have a DOCTYPE; remove it")
    root = XmlElement(document, None)
    if root.tag != "definitions" or not str(document.tag).startswith("{"):
        actual = f"{document.tag!r} (line {root.line})"
        raise InvalidDocument(f"not BPMN 2.0: the root is {actual}, not <definitions> in BPMN's namespace")
    namespace = str(document.tag).removesuffix("definitions")
    tags = {namespace + tag for tag in node_tags}
    for process in document.iterchildren(f"{namespace}process"):
        if sum(element.tag in tags for element in process.iter()) > limits.definition_nodes:
            raise InvalidDocument(describe_excess_nodes(limits), f"line {process.sourceline}")
    pending = [(element, root) for element in reversed(document)]
    while pending:
        source, parent = pending.pop()
        if (element := XmlElement(source, parent)).tag != "extensionElements":
            parent.children.append(element)
            parent = element
        pending += [(child, parent) for child in reversed(source)]
    return root


@lru_cache(maxsize=1024)
def _shorten_name(qualified: str) -> str:
    namespace, _, local = qualified[1:].partition("}")
    return _PREFIXES[namespace] + local if namespace in _PREFIXES else qualified
