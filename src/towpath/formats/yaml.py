"""Reads and writes YAML 1.2 as an alternative syntax for JSON values.

Values are built from libyaml's parser events. PyYAML's loader is unsuitable: it rejects a redefined anchor, which YAML
1.2 allows, and it builds a node graph that needs several times the memory of the values before any limit applies.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from towpath._util.json_documents import (
    TOO_MANY_DIGITS,
    DocumentKind,
    InvalidDocument,
    describe_excess_depth,
    describe_excess_nodes,
    describe_oversized_document,
    describe_oversized_value,
    format_json_value,
    get_max_depth,
    parse_float,
)
from towpath._util.limits import Limits
from towpath._util.values import INTEGER_BOUND, MAX_INTEGER_DIGITS

_KEYWORDS = {"": None, "~": None} | {
    spelling: value
    for word, value in {"null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]+|0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?(0[0-9]+|[0-9]+(_[0-9]+)+)(\.[0-9]*)?")
"""Matches `007` and `1_000`, which YAML 1.1 and 1.2 interpret differently."""
_STRING_TAG = "tag:yaml.org,2002:str"
_MERGE = "<<"
_MERGE_KEY = object()
_NO_KEY = object()
_NUMBER_PREFIXES = frozenset("0123456789+-.")
_ANCHOR_ADVICE = "an anchor's name may contain only ASCII letters, digits, - and _"
_ADVICE_BY_PROBLEM = {
    "did not find expected alphabetic or numeric character": f"{_ANCHOR_ADVICE}; quote text that begins with * or &",
    "found invalid Unicode character escape code": r"write the character itself, or one escape such as \U0001F600",
    "found character that cannot start any token": "indent with spaces, and quote text that begins with `, @ or %",
    "mapping values are not allowed in this context": (
        'check the indentation, quote text that contains ": ", and put a plain space after each key\'s colon'
    ),
    "found incompatible YAML document": "only YAML 1.2 is read",
}


def parse_yaml(
    data: bytes, limits: Limits, kind: DocumentKind = "other", parse_number: Callable[[str], float] = parse_float
) -> Any:
    """Return the single document in `data`. An alias yields the same object as its anchor."""
    try:
        return _DocumentBuilder(limits, kind, parse_number).build_document(yaml.parse(data, yaml.CBaseLoader))
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if advice := _ADVICE_BY_PROBLEM.get(error.problem):
            cause += f"; {advice}"
        raise InvalidDocument(
            f"not YAML: {cause}", _format_position(error.problem_mark or error.context_mark)
        ) from None
    except yaml.reader.ReaderError as error:
        cause = f"not YAML: {error.reason}; save it as UTF-8 text"
        raise InvalidDocument(cause, f"position {error.position}") from None


def format_yaml(document: Any) -> str:
    """Return YAML text that `parse_yaml` reads back as `document`."""
    text: str = yaml.dump(document, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=-1)
    return text


class _Dumper(yaml.CSafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_string(self, text: str) -> Any:
        is_plain = text.isprintable() and text[:1].isalpha() and text not in _KEYWORDS
        return self.represent_scalar(_STRING_TAG, text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_string)


def _format_position(mark: Any) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}" if mark else ""


def _parse_plain_scalar(text: str, parse_number: Callable[[str], float] = parse_float) -> Any:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text[0] not in _NUMBER_PREFIXES:
        return text
    if text.isascii() and text.isdigit() and text[0] != "0" and len(text) <= MAX_INTEGER_DIGITS:
        return int(text)
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        raise ValueError(
            f"{format_json_value(text)} may be a number or text: quote it, or write it with no leading 0 and no _"
        )
    if _INTEGER.fullmatch(text):
        if len(text.lstrip("+-")) > MAX_INTEGER_DIGITS or abs(number := int(text, 0)) >= INTEGER_BOUND:
            raise ValueError(TOO_MANY_DIGITS)
        return number
    if _FLOAT.fullmatch(text):
        return parse_number(text)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(f"{text} is not a JSON number")
    return text


@dataclass
class _OpenCollection:
    items: Any
    anchor: str | None
    size_before: int
    key: Any = _NO_KEY
    merged: dict[str, Any] | None = None


class _DocumentBuilder:
    """Builds values from events. The private methods raise `ValueError`, and `build_document` adds the position."""

    def __init__(self, limits: Limits, kind: DocumentKind, parse_number: Callable[[str], float]) -> None:
        self.document: Any = None
        self._limits, self._kind, self._parse_number = limits, kind, parse_number
        self._has_started = False
        self._open_collections: list[_OpenCollection] = []
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._size = 0
        """A lower bound on the JSON size of the document so far, in bytes and with aliases expanded."""

    def build_document(self, events: Iterable[Any]) -> Any:
        for event in events:
            try:
                match type(event):
                    case yaml.ScalarEvent:
                        self._add_scalar(event)
                    case yaml.MappingStartEvent:
                        self._begin_collection(event, {})
                    case yaml.SequenceStartEvent:
                        self._begin_collection(event, [])
                    case yaml.MappingEndEvent | yaml.SequenceEndEvent:
                        self._end_collection()
                    case yaml.AliasEvent:
                        self._add_alias(event.anchor)
                    case yaml.DocumentStartEvent:
                        self._begin_document(event)
            except ValueError as error:
                raise InvalidDocument(str(error), _format_position(event.start_mark)) from None
        return self.document

    def _begin_document(self, event: Any) -> None:
        if self._has_started:
            raise ValueError("a second document begins here; a file holds one")
        if event.version not in (None, (1, 2)):
            raise ValueError("only YAML 1.2 is read; remove the %YAML line, and write yes and no as true and false")
        self._has_started = True

    def _end_collection(self) -> None:
        collection = self._open_collections.pop()
        value = collection.merged | collection.items if collection.merged else collection.items
        self._add_value(value, collection.anchor, self._size - collection.size_before)
        is_node = (
            self._kind == "definition" and len(self._open_collections) == 2 and self._open_collections[0].key == "nodes"
        )
        if is_node and len(self._open_collections[1].items) > self._limits.definition_nodes:
            raise ValueError(describe_excess_nodes(self._limits))

    def _expects_key(self) -> bool:
        return (
            bool(self._open_collections)
            and isinstance(self._open_collections[-1].items, dict)
            and self._open_collections[-1].key is _NO_KEY
        )

    def _add_scalar(self, event: Any) -> None:
        if event.tag not in (None, _STRING_TAG):
            raise _build_tag_error(event.tag)
        value = text = event.value
        if not event.style and event.tag is None:
            if event.anchor and text.startswith((":", "?")):
                # libyaml ends an anchor at these characters, and reads the rest of its name as content.
                raise ValueError(
                    f"{format_json_value(text)} follows the anchor {format_json_value(event.anchor)}: {_ANCHOR_ADVICE}"
                )
            if not self._expects_key():
                value = _parse_plain_scalar(text, self._parse_number)
            elif text == _MERGE:
                value = _MERGE_KEY
        self._size += len(text) + 1
        self._add_value(value, event.anchor, len(text) + 1)

    def _begin_collection(self, event: Any, items: list[Any] | dict[str, Any]) -> None:
        if event.tag is not None:
            raise _build_tag_error(event.tag)
        if len(self._open_collections) >= get_max_depth(self._limits):
            raise ValueError(describe_excess_depth(self._limits))
        self._anchors.pop(event.anchor, None)
        self._open_collections.append(_OpenCollection(items, event.anchor, self._size))
        self._size += 2

    def _add_alias(self, anchor: str) -> None:
        if anchor not in self._anchors:
            raise ValueError(
                f"no anchor {format_json_value(anchor)} ends before this alias; quote text that begins with *"
            )
        value, size = self._anchors[anchor]
        self._size += size
        if self._kind == "value" and self._size > self._limits.value_bytes:
            raise ValueError(f"with its aliases written out, the value is {describe_oversized_value(self._limits)}")
        if self._size > self._limits.definition_bytes:
            raise ValueError(
                f"with its aliases written out, the document is {describe_oversized_document(self._limits)}"
            )
        self._add_value(value, None, size)

    def _add_value(self, value: Any, anchor: str | None, size: int) -> None:
        if anchor is not None:
            self._anchors[anchor] = (_MERGE if value is _MERGE_KEY else value, size)
        if not self._open_collections:
            self.document = value
            return
        parent = self._open_collections[-1]
        if isinstance(parent.items, list):
            parent.items.append(value)
        elif parent.key is _NO_KEY:
            parent.key = _check_key(value, parent)
        else:
            if parent.key is _MERGE_KEY:
                parent.merged = _merge_mappings(value)
            else:
                parent.items[parent.key] = value
            parent.key = _NO_KEY


def _build_tag_error(tag: str) -> ValueError:
    return ValueError(
        f'the tag {format_json_value(tag)} is not supported; quote text that begins with !, such as "!" and "!="'
    )


def _check_key(key: Any, parent: _OpenCollection) -> Any:
    if key is _MERGE_KEY:
        if parent.merged is not None:
            raise ValueError('duplicate key "<<"; merge several with <<: [*a, *b]')
    elif not isinstance(key, str):
        raise ValueError(f"a key must be text, not {format_json_value(key)}")
    elif key in parent.items:
        raise ValueError(f"duplicate key {format_json_value(key)}")
    return key


def _merge_mappings(sources: Any) -> dict[str, Any]:
    """Return the mapping that a `<<` key merges. If several `sources` have a key, the first takes precedence."""
    merged: dict[str, Any] = {}
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise ValueError(f"<< merges objects, not {format_json_value(source)}")
        merged |= {key: value for key, value in source.items() if key not in merged}
    return merged
