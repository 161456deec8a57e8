"""Parses a JSON or YAML document into JSON values, and rejects ambiguous input."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from towpath._util.json_documents import (
    TOO_MANY_DIGITS,
    DocumentKind,
    InvalidDocument,
    RepeatedKey,
    copy_json_document,
    describe_excess_depth,
    describe_excess_nodes,
    describe_oversized_document,
    describe_oversized_value,
    parse_float,
    parse_number_literal,
)
from towpath._util.limits import DEFAULT_LIMITS, Limits
from towpath._util.values import encode_json
lazy from towpath.formats.yaml import parse_yaml

_BPMN_FILE_NAME = re.compile(r"(.*\.(?:bpmn2?|xml))(?:#(.+))?", re.IGNORECASE | re.DOTALL)


def split_bpmn_path(path: str | os.PathLike[str]) -> tuple[str, str | None] | None:
    """Split `orders.bpmn#refund` into the file path and process id. Return None if `path` is not a BPMN file."""
    directory, slash, name = (text := os.fspath(path)).rpartition("/")
    match = _BPMN_FILE_NAME.fullmatch(name)
    return (directory + slash + match[1], match[2]) if match and not (match[2] and os.path.isfile(text)) else None


def read_bytes(path: str | os.PathLike[str], limits: Limits) -> bytes:
    """Read at most one byte more than `limits.definition_bytes`, which suffices to detect an oversized file."""
    try:
        with Path(path).open("rb") as stream:
            return stream.read(limits.definition_bytes + 1)
    except (OSError, ValueError) as error:
        raise InvalidDocument(f"cannot be read: {getattr(error, 'strerror', error)}", str(Path(path))) from None


def read_document(
    path: str | os.PathLike[str],
    limits: Limits = DEFAULT_LIMITS,
    kind: DocumentKind = "other",
    keeps_literals: bool = False,
) -> Any:
    """Parse the file at `path`: as YAML 1.2 if its name ends in .yaml or .yml, and otherwise as JSON."""
    file = Path(path)
    data = read_bytes(file, limits)
    try:
        return parse_document(
            data, yaml=file.suffix.lower() in (".yaml", ".yml"), limits=limits, kind=kind, keeps_literals=keeps_literals
        )
    except ValueError as error:
        raise InvalidDocument(str(error), str(file)) from None


def parse_document(
    data: bytes,
    *,
    yaml: bool,
    limits: Limits = DEFAULT_LIMITS,
    kind: DocumentKind = "other",
    keeps_literals: bool = False,
) -> Any:
    """Return the JSON value in `data`, or raise `InvalidDocument`. `kind` selects the limits that apply.

    With `keeps_literals`, the result can contain a `NumberLiteral`, which the caller must resolve.
    """
    # Measuring the values of a YAML file would take seconds, so the size of the file counts instead.
    if len(data) > limits.value_bytes and (
        kind in ("value", "scenario") if yaml else kind == "value" and _is_oversized_json(data, limits)
    ):
        raise InvalidDocument(describe_oversized_value(limits))
    if len(data) > limits.definition_bytes:
        raise InvalidDocument(describe_oversized_document(limits))
    if not data.strip():
        raise InvalidDocument("the document is empty")
    parse_number = parse_number_literal if keeps_literals else parse_float
    if yaml:
        return copy_json_document(parse_yaml(data, limits, kind, parse_number), limits)
    document = _parse_json(data, limits, parse_number)
    nodes = document.get("nodes") if kind == "definition" and isinstance(document, dict) else None
    if isinstance(nodes, dict) and len(nodes) > limits.definition_nodes:
        raise InvalidDocument(describe_excess_nodes(limits))
    return copy_json_document(document, limits)


def _is_oversized_json(data: bytes, limits: Limits) -> bool:
    """Measure without whitespace and escapes. This runs in C, several times faster than the checked parse."""
    try:
        return len(encode_json(json.loads(data))) > limits.value_bytes
    except ValueError, RecursionError:
        return False  # The checked parse reports the cause.


def _parse_json(data: bytes, limits: Limits, parse_number: Callable[[str], float]) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_build_object, parse_float=parse_number)
    except json.JSONDecodeError as error:
        raise InvalidDocument(f"not JSON: {error.msg}", f"line {error.lineno}, column {error.colno}") from None
    except UnicodeDecodeError as error:
        raise InvalidDocument(f"not {error.encoding.upper()} text; save it as UTF-8", f"byte {error.start}") from None
    except InvalidDocument:
        raise
    except ValueError:
        raise InvalidDocument(TOO_MANY_DIGITS) from None
    except RecursionError:
        raise InvalidDocument(describe_excess_depth(limits)) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | RepeatedKey:
    fields = dict(pairs)
    if len(fields) == len(pairs):
        return fields
    return RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
