"""The state that is shared while one process is imported: element lookup, expression translation and diagnostics."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, TypedDict, Unpack

from towpath._util.json_documents import InvalidDocument
from towpath._util.limits import Limits
from towpath._util.text import abbreviate
from towpath.diagram import notation
from towpath.expressions import translation as expressions
from towpath.formats.bpmn import extension
from towpath.formats.bpmn.importer.xml_elements import XmlElement
from towpath.formats.documents import parse_document
from towpath.model.configs import VariableMapping
from towpath.model.conversion import convert_record
from towpath.model.diagnostics import ValidationError, ValidationErrorCode as Code

type Fields = dict[str, Any]
"""A node, edge or config in its serialized (JSON) form."""

EVENTS = ("startEvent", "endEvent", "boundaryEvent", notation.THROW, notation.CATCH)
GATEWAYS = {"exclusiveGateway": "XOR", "parallelGateway": "AND", "inclusiveGateway": "OR", "eventBasedGateway": "EVENT"}
NODES = (*notation.ACTIVITIES, *EVENTS, *GATEWAYS)
UNSUPPORTED_NODES = ("transaction", "adHocSubProcess", "complexGateway")
_DECLARATIONS = ("message", "signal", "error", "escalation")
_TAGS_NAMED_IN_DIAGNOSTICS = {*NODES, *UNSUPPORTED_NODES, *_DECLARATIONS, "sequenceFlow", "process"}


class _TranslationOptions(TypedDict, total=False):
    rename: Fields | None
    condition: bool


class ProcessReader:
    def __init__(self, process: XmlElement, elements_by_id: dict[str, XmlElement], limits: Limits) -> None:
        self.process, self.elements_by_id, self.limits = process, elements_by_id, limits
        self.is_export = "towpath:version" in process.attributes
        self.has_bpmn_rules = not self.is_export
        self.errors: list[ValidationError] = []
        self.warnings: list[ValidationError] = []
        self.declarations: dict[str, XmlElement] = {}
        """The messages, signals, errors and escalations that the process refers to, by ID."""

    @cached_property
    def camunda_version(self) -> Literal[7, 8] | None:
        """The Camunda version that the file's execution platform names, or else that the extensions in use imply."""
        if self.process.parent and (platform := self.process.parent.attributes.get("modeler:executionPlatform")):
            return 8 if platform == "Camunda Cloud" else 7
        prefixes = self.process.find_used_prefixes()
        return 8 if "zeebe" in prefixes else 7 if "camunda" in prefixes else None

    def reject(self, element: XmlElement, text: str) -> None:
        self.errors.append(self._build_diagnostic(Code.INVALID_DOCUMENT, element, text))

    def reject_subtree(self, element: XmlElement, text: str) -> None:
        """Reject `element` without reporting further errors for its attributes and descendants."""
        self.reject(element, text)
        element.children.clear()
        element.unread.clear()

    def warn(self, element: XmlElement, text: str) -> None:
        self.warnings.append(self._build_diagnostic(Code.SETTING_IGNORED, element, text))

    def _build_diagnostic(self, code: Code, element: XmlElement, text: str) -> ValidationError:
        line = element.line
        while element.tag not in _TAGS_NAMED_IN_DIAGNOSTICS and element.parent:
            element = element.parent
        key = self.decode_id(element.id)
        return ValidationError(
            code=code,
            message=f"{element.tag} {abbreviate(key)} (line {line}) {text}",
            node_id=key if element.tag in (*NODES, *UNSUPPORTED_NODES) else None,
            edge_id=key if element.tag == "sequenceFlow" else None,
        )

    def decode_id(self, xml_id: str) -> str:
        return extension.unescape_id(xml_id) if self.is_export else xml_id

    def decode_text(self, text: str) -> str:
        return extension.unescape(text) if self.is_export else text

    def was_exported(self, element: XmlElement) -> bool:
        """Return whether Towpath wrote `element`, as opposed to another tool or a later edit of an export."""
        return self.is_export and "towpath:order" in element.attributes

    def get_order(self, element: XmlElement) -> float:
        order = element.get("towpath:order") or element.get("order")
        return float(order) if order.isdecimal() else float("inf")

    def read_fields(self, element: XmlElement, tag: str = "towpath:fields") -> Fields:
        """Return the JSON object in the extension element `tag`, or `{}` if it is absent or malformed."""
        if (container := element.read_first(tag)) is None:
            return {}
        try:
            fields = parse_document(container.text.encode(), yaml=False, limits=self.limits)
            if not isinstance(fields, dict):
                raise InvalidDocument("expected an object")
            for key in ("config", "mapping", "multiInstance", "metadata"):
                if not isinstance(fields.get(key, {}), dict):
                    raise InvalidDocument("expected an object", key)
            # The importer adds to these fields before the whole draft is type-checked.
            convert_record(fields.get("mapping", {}), VariableMapping, "mapping")
        except InvalidDocument as error:
            self.reject(container, f"has a malformed <{tag}>: {error}. Correct it, or export the definition again.")
            return {}
        return fields

    def read_labels(self, element: XmlElement, fields: Fields, default_name: str | None = None) -> None:
        """Add the name, the description and the extension properties of `element` to `fields`."""
        name, is_named = self.decode_text(element.attributes.get("name", "")), element.get_boolean("towpath:named")
        if self.was_exported(element) or (self.is_export and element is self.process):
            if "name" in element.attributes and (is_named or not name or name != default_name):
                fields["name"] = name
        elif name.strip():
            fields["name"] = name
        texts = [
            child.text
            for child in element.find_all("documentation")
            if child.get("textFormat") != extension.NOTE_FORMAT
        ]
        if texts := [self.decode_text(text) for text in texts if self.is_export or text.strip()]:
            fields["description"] = "\n\n".join(texts)
        for container in element.read_all("camunda:properties", "zeebe:properties"):
            for child in container.read_all("camunda:property", "zeebe:property"):
                if child.get("name") == "inbound.type":
                    self.reject(child, "is an inbound connector. Use a plain message event, and send the message.")
                store_metadata(fields, f"property:{child.get('name') or child.id}", child.get("value"))

    def find_declaration(self, element: XmlElement, kind: str) -> XmlElement | None:
        """Return the message, signal, error or escalation (`kind`) that `element` refers to."""
        if not (key := element.get_reference(f"{kind}Ref")):
            return None
        declaration = self.elements_by_id.get(key)
        if declaration is None or declaration.tag != kind:
            self.reject(
                element, f"refers to the {kind} {abbreviate(key)}, which the file does not declare. Choose one."
            )
            return None
        return self.declarations.setdefault(key, declaration)

    def read_feel(self, element: XmlElement, text: str, **options: Unpack[_TranslationOptions]) -> Any:
        """Read a Zeebe attribute, which is FEEL if it starts with `=` and a literal otherwise."""
        return self._translate(element, expressions.translate_feel, text[1:], options) if text[:1] == "=" else text

    def read_juel(self, element: XmlElement, text: str, **options: Unpack[_TranslationOptions]) -> Any:
        """Read a Camunda 7 attribute, which is text that can contain `${...}`."""
        return self._translate(element, expressions.translate_juel, text, options) if has_juel(text) else text

    def read_expression(self, element: XmlElement, text: str, **options: Unpack[_TranslationOptions]) -> Any:
        """Read a standard BPMN attribute, which can contain FEEL or JUEL."""
        return (self.read_feel if text.startswith("=") else self.read_juel)(element, text, **options)

    def require_constant(self, element: XmlElement, subject: str, value: Any) -> str:
        """Return `value` if it is a string, and reject `element` if it is an expression."""
        if isinstance(value, str):
            return value
        if value is not _UNTRANSLATED:
            self.reject(element, f"computes its {subject}. Use a constant, and a gateway to choose between several.")
        return "?"

    def read_condition(self, element: XmlElement, rename: Fields | None = None) -> Any:
        """Return the condition in `element` as JSONLogic, or `None` if it is empty."""
        text, language = element.text.strip(), element.get("language")
        if not text:
            return None
        if text in ("true", "false"):
            return text == "true"
        default_language = self.process.parent.get("expressionLanguage") if self.process.parent else ""
        if "feel" in (language or default_language).lower() and not has_juel(text):
            text = "=" + text.removeprefix("=")
        # XPath is BPMN's default language, so modellers declare it whatever the expression is written in.
        is_unsupported = language and not any(name in language.lower() for name in ("feel", "juel", "xpath"))
        if is_unsupported or not (text.startswith("=") or has_juel(text)):
            subject = (
                f"a condition in {abbreviate(language)}" if is_unsupported else f"the condition {abbreviate(text)}"
            )
            self.reject(element, f"has {subject}. Write it in FEEL (=...) or JUEL (${{...}}).")
            return _UNTRANSLATED
        rule = self.read_expression(element, text, rename=rename, condition=True)
        return False if rule is None else rule

    def _translate(
        self, element: XmlElement, translate: Callable[..., Any], text: str, options: _TranslationOptions
    ) -> Any:
        try:
            return translate(text, **options)
        except expressions.Untranslatable as reason:
            self.reject(element, f"has the expression {abbreviate(text)}: {reason}.")
            return _UNTRANSLATED


_UNTRANSLATED: Any = {"var": "?"}
"""The placeholder for a rejected expression. It lets the import continue and report every error."""


def has_juel(text: str) -> bool:
    return "${" in text or "#{" in text


def store_metadata(fields: Fields, name: str, value: Any) -> None:
    """Store `value` in `metadata.imported`, which is for users' tools and is not read by the engine."""
    metadata = fields.setdefault("metadata", {})
    previous = metadata.get("imported")
    metadata["imported"] = previous if isinstance(previous, dict) else {}
    metadata["imported"][name] = value


def add_mapping(node: Fields, side: str, name: str, rule: Any) -> None:
    mapping = node.setdefault("mapping", {})
    mapping[side] = mapping.get(side) or {}
    mapping[side][name] = rule


def isolate_result(node: Fields) -> None:
    node.setdefault("mapping", {})["isolated"] = True
