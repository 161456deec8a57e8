"""The ``towpath:`` XML extension, and the escaping that lets XML store any ID and text. See docs/export.md."""

import json
import re
from typing import Any

NAMESPACE = "urn:towpath:bpmn"
VERSION = "1"
NOTE_FORMAT = "text/plain; origin=towpath"
"""The ``textFormat`` of documentation that the export generates from other fields and the import ignores."""

# Characters that are invalid in XML, that XML parsers normalize, or that control a terminal.
_UNSAFE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_LOOKS_ESCAPED = r"_(?=x[0-9A-F]{4})"
_NOT_IN_JSON = re.compile(f"[{_UNSAFE}]")
# Modellers drop text that is all blank, and write a tab in an attribute so that it reads back as a space.
_NOT_IN_TEXT = re.compile(rf"[{_UNSAFE}]|{_LOOKS_ESCAPED}|\A[\s\ufeff](?=[\s\ufeff]*\Z)")
_NOT_IN_ATTRIBUTES = re.compile(rf"[\t{_UNSAFE}]|{_LOOKS_ESCAPED}")
# XML allows non-ASCII letters in IDs, but bpmn-js rejects them.
_NOT_IN_IDS = re.compile(rf"[^A-Za-z0-9_.-]|\A[0-9.-]|{_LOOKS_ESCAPED}")
_ESCAPE = re.compile(r"_x((?:10|[1-9A-F])?[0-9A-F]{4})_")


def escape_text(text: str) -> str:
    return _NOT_IN_TEXT.sub(_escape_match, text)


def escape_attribute(text: str) -> str:
    return _NOT_IN_ATTRIBUTES.sub(_escape_match, text)


def escape_id(text: str, occurrence: int = 1) -> str:
    """Return a valid XML ID. ``occurrence`` distinguishes objects that share an ID, such as a process and a node."""
    stem = _NOT_IN_IDS.sub(_escape_match, text)
    return stem if stem and occurrence == 1 else f"{stem}_x0000_{occurrence}"


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text)


def unescape_id(xml_id: str) -> str:
    return unescape(xml_id).partition("\0")[0]


def encode_fields(fields: dict[str, Any]) -> str:
    """Return the content of ``towpath:fields``, which is JSON and uses only JSON escapes."""
    return _NOT_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(fields, ensure_ascii=False))


def _escape_match(match: re.Match[str]) -> str:
    return f"_x{ord(match[0]):04X}_"
