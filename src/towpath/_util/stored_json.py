"""The two stored forms of JSON that keep the types of `TypedText` values.

- As bytes, a typed value is the array `[text, tag]` between two tab characters. The encoder writes no other raw tab,
  so no user's value can imitate one, and a document without typed values is ordinary JSON that costs nothing extra.
- For a storage that takes only JSON values, the tags are a separate sparse tree of the same shape as the document.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from towpath._util.typed_text import TypedText, restore_typed_text

type TagTree = str | dict[str, TagTree]
"""The tag of a typed value, or the trees of a container's items by key or index."""

type TypedCopies = dict[int, tuple[str, str]]
"""By `id`, each plain string that users' code got in place of a typed value, with its tag.

Identity tells a string that was passed on from one that only has the same characters.
"""

_DELIMITER = b"\t"
_PLACEHOLDER = "0E0"
"""A number that the encoder never writes, because its exponents are lowercase."""


def _encode_typed_text(text: TypedText) -> msgspec.Raw:
    return msgspec.Raw(_DELIMITER + msgspec.json.encode((str(text), text.tag)) + _DELIMITER)


encode_stored = msgspec.json.Encoder(enc_hook=_encode_typed_text).encode


def build_stored_decoder(document_type: Any = Any) -> Callable[[bytes], Any]:
    """Return the inverse of `encode_stored` for documents of `document_type`."""
    decode_plain = msgspec.json.Decoder(document_type).decode

    def decode(data: bytes) -> Any:
        return msgspec.convert(_decode_typed(data), document_type) if _DELIMITER in data else decode_plain(data)

    return decode


decode_stored = build_stored_decoder()


def copy_as_plain(value: Any, copies: TypedCopies) -> Any:
    """Return a deep copy in which each typed value is a plain string, and add those strings to `copies`."""

    def record_copy(text: str, tag: str) -> str:
        copies[id(text)] = text, tag
        return text

    data = encode_stored(value)
    return _decode_typed(data, record_copy) if _DELIMITER in data else decode_stored(data)


def _decode_typed(data: bytes, build_value: Callable[[str, str], str] = restore_typed_text) -> Any:
    """The decoder's float hook puts each typed value in place, which saves a walk over the document."""
    segments = data.split(_DELIMITER)
    typed_values = (build_value(*msgspec.json.decode(segment)) for segment in segments[1::2])
    decoder = msgspec.json.Decoder(float_hook=lambda text: next(typed_values) if text == _PLACEHOLDER else float(text))
    return decoder.decode(_PLACEHOLDER.encode().join(segments[::2]))


def has_typed_text(value: Any) -> bool:
    return _DELIMITER in encode_stored(value)


def collect_tags(document: Any) -> TagTree | None:
    """Return the tags of the typed values in the JSON form of `document`, or None if it has none."""
    data = encode_stored(document)
    return _collect_tags(_decode_typed(data)) if _DELIMITER in data else None


def _collect_tags(value: Any) -> TagTree | None:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(key): tags for key, item in items if (tags := _collect_tags(item))} or None
    return value.tag if isinstance(value, TypedText) else None


def apply_tags(value: Any, tags: TagTree | None) -> Any:
    """Return the JSON `value` with the types that `collect_tags` found. `value` is not changed."""
    if isinstance(tags, str) and isinstance(value, str):
        return restore_typed_text(value, tags)
    if isinstance(tags, dict) and isinstance(value, dict):
        return {key: apply_tags(item, tags.get(key)) for key, item in value.items()}
    if isinstance(tags, dict) and isinstance(value, list):
        return [apply_tags(item, tags.get(str(index))) for index, item in enumerate(value)]
    return value
