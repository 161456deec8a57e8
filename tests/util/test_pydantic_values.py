"""Pydantic types, sets, bytes and non-string keys are read back as they were written."""

import dataclasses
import enum
from collections import deque
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, RootModel, SecretStr
from pydantic.alias_generators import to_camel

from towpath._util.errors import InvalidValue
from towpath._util.stored_json import decode_stored, encode_stored
from towpath._util.typed_text import DateTimeText, DecimalText
from towpath._util.values import from_json_value, to_json_value, to_variables

DUE = datetime(2030, 7, 1, 9, tzinfo=ZoneInfo("Europe/Paris"))


class Kind(enum.Enum):
    CARD = "card"
    CASH = "cash"


class Priority(enum.IntEnum):
    HIGH = 1


class Line(BaseModel, frozen=True, alias_generator=to_camel):
    unit_price: Decimal = Field(gt=0)


LINE = Line(unitPrice=Decimal("1.10"))


class Aliased(BaseModel):
    plain: int = Field(alias="A")
    split: int = Field(validation_alias="in", serialization_alias="out")
    output_only: int = Field(serialization_alias="shown")
    choice: int = Field(validation_alias=AliasChoices(AliasPath("x", 0), "first", "second"))
    left: int = Field(validation_alias=AliasPath("pair", "items", 0))
    right: int = Field(validation_alias=AliasPath("pair", "items", 1))


ALIASED = {"A": 1, "in": 2, "output_only": 3, "first": 4, "pair": {"items": [5, 6]}}


class Strict(BaseModel, strict=True, extra="forbid"):
    count: int = 1
    due: datetime = DUE
    day: date = date(2030, 1, 2)
    delay: timedelta = timedelta(days=400, microseconds=5)
    id: UUID = UUID(int=1)
    kind: Kind = Kind.CARD
    tags: set[str] = {"a", "b"}
    lines: frozenset[Line] = frozenset({LINE})
    pair: tuple[int, Decimal] = (1, Decimal("2.0"))
    sequence: Sequence[Line] = [LINE]
    queue: deque[int] = deque([1])
    content: bytes = b"\xff\x00"
    by_number: dict[int, Line] = {1: LINE}
    by_id: dict[UUID, int] = {UUID(int=2): 1}
    by_priority: dict[Priority, int] = {Priority.HIGH: 1}
    url: pydantic.HttpUrl = pydantic.HttpUrl("https://example.com/a")
    email: pydantic.EmailStr = "ann@example.com"
    path: Path = Path("a/b")
    address: IPv4Address = IPv4Address("192.0.2.1")
    either: str | float | Decimal = Decimal("1.5")
    type: str = "a field with the name of a schema key"
    cache: int = Field(0, exclude=True)

    @pydantic.computed_field
    @property
    def doubled(self) -> int:
        return 2 * self.count


class Card(BaseModel):
    kind: Literal[Kind.CARD] = Kind.CARD


class Cash(BaseModel):
    kind: Literal[Kind.CASH] = Kind.CASH


class Envelope[T](BaseModel, extra="allow"):
    content: T


class Tree(BaseModel):
    children: list[Tree] = Field([], validation_alias="nodes")


class Serialized(BaseModel):
    words: list[str] = Field(validation_alias="text")
    digest: Annotated[
        bytes,
        pydantic.PlainSerializer(bytes.hex, when_used="json"),
        pydantic.BeforeValidator(bytes.fromhex),
    ]
    encoded: pydantic.Base64Bytes
    document: pydantic.Json[list[int]]
    line: Line

    @pydantic.field_serializer("words")
    def join_words(self, words):
        return " ".join(words)

    @pydantic.field_validator("words", mode="before")
    @classmethod
    def split_words(cls, text):
        return text.split()


SERIALIZED = {"text": "a b", "digest": "ff", "encoded": "/w==", "document": "[1]", "line": {"unitPrice": "1.10"}}


class Version(BaseModel):
    major: int

    @pydantic.model_serializer
    def format_version(self):
        return f"v{self.major}"

    @pydantic.model_validator(mode="before")
    @classmethod
    def parse_version(cls, text):
        return {"major": text[1:]}


@pydantic.dataclasses.dataclass
class Parcel:
    weight: int = Field(gt=0, alias="kg")


class Shipment(msgspec.Struct, rename="camel", tag=True):
    payment_method: Card | Cash
    due: datetime
    count: Annotated[int, msgspec.Meta(gt=0)] = 1


class Box[T](msgspec.Struct):
    content: T


class Summary(TypedDict):
    first_line: Line


@dataclasses.dataclass
class Batch:
    all_shipments: list[Shipment]
    summary: Summary


class Pair(NamedTuple):
    line: Line
    tags: set[int]


class Manifest(BaseModel, arbitrary_types_allowed=True, alias_generator=to_camel):
    batch: Batch
    shipment: Shipment | None


@dataclasses.dataclass
class Attachment:
    content: bytes
    tags: frozenset[int]
    sizes: dict[int, dict[UUID, date]]


class Login(BaseModel):
    password: SecretStr = Field(min_length=4)

    @pydantic.field_validator("password", mode="before")
    @classmethod
    def reject_spaces(cls, text):
        if " " in text:
            raise ValueError(f"{text} has a space")
        return text


SHIPMENT = Shipment(Cash(), DUE)
BATCH = Batch([SHIPMENT], {"first_line": LINE})


def round_trip(value, annotation):
    stored = decode_stored(encode_stored(to_json_value(value, "v", annotation=annotation)))
    return from_json_value(stored, annotation, "v")


@pytest.mark.parametrize(
    "value",
    [
        Aliased(**ALIASED),
        Strict(),
        RootModel[dict[int, Line]]({1: LINE}),
        RootModel[Decimal](Decimal("1.0")),
        Envelope[Line](content=LINE, note="extra"),
        Tree(nodes=[Tree(nodes=[Tree()])]),
        Serialized(**SERIALIZED),
        Envelope[list[Version]](content=["v2"]),
        Parcel(kg=2),
        SHIPMENT,
        BATCH,
        Pair(LINE, {1}),
        Manifest(batch=BATCH, shipment=SHIPMENT),
        Attachment(b"\xff", frozenset({1, 2}), {1: {UUID(int=1): date(2030, 1, 1)}}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_object_round_trips(value):
    assert round_trip(value, type(value)) == value


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ([Cash(), Card()], list[Annotated[Card | Cash, Field(discriminator="kind")]]),
        ({"a": LINE, "b": 1, "c": None}, dict[str, Line | int | None]),
        ([Box(LINE)], list[Box[Line]]),
        ({"first_line": LINE}, Summary),
        (pydantic.AnyUrl("ftp://example.com/"), pydantic.AnyUrl),
        ({1, 2}, set[int]),
        (b"\xff", bytes),
        ({-1: "a"}, dict[int, str]),
        ({Kind.CARD: 1}, dict[Kind, int]),
    ],
)
def test_annotated_value_round_trips(value, annotation):
    assert round_trip(value, annotation) == value


def test_variables_have_the_names_by_which_the_model_validates():
    assert to_variables(Aliased(**ALIASED)) == ALIASED
    assert to_variables(Serialized(**SERIALIZED)) == SERIALIZED


def test_fields_keep_their_types():
    variables = to_variables(Strict())
    assert (type(variables["due"]), type(variables["sequence"][0]["unitPrice"])) == (DateTimeText, DecimalText)
    assert not {"cache", "doubled"} & variables.keys()
    assert round_trip(Strict(), Strict).due.tzinfo == DUE.tzinfo
    assert round_trip(BATCH, Batch).all_shipments[0].due.tzinfo == DUE.tzinfo


@pytest.mark.parametrize(
    ("value", "annotation", "reason"),
    [
        ([{"unitPrice": "0"}], list[Line], "0.unitPrice: Input should be greater than 0"),
        ({"count": "1"}, Strict, "count: Input should be a valid integer"),
        ({"due": 5}, Strict, "due: Input should be a valid datetime"),
        ({"other": 1}, Strict, "other: Extra inputs"),
        ({"content": "?"}, Strict, "content: bytes must be Base64"),
        ({"email": "ann"}, Strict, "email: value is not a valid email"),
        ({"kg": 0}, Parcel, "kg: Input should be greater than 0"),
        (0, Annotated[int, Field(gt=0)], "as int: Input should be greater than 0"),
        ({"paymentMethod": {}, "due": "2030-01-01T00:00:00", "count": 0}, Shipment, "count: Expected `int` >= 1"),
        ({"paymentMethod": {}}, Shipment, "missing required field `due`"),
        (
            {"a": [0, 1]},
            dict[str, tuple[Annotated[int, msgspec.Meta(gt=0)], pydantic.PositiveInt]],
            "only in a struct; use pydantic.Field",
        ),
    ],
)
def test_violated_constraint_names_the_field(value, annotation, reason):
    with pytest.raises(InvalidValue, match=reason):
        from_json_value(value, annotation, "v")


def test_secret_is_neither_stored_nor_quoted():
    with pytest.raises(InvalidValue, match=r"^variable password is a secret") as error:
        to_variables(Login(password="hunter2"))
    assert "hunter2" not in str(error.value)
    for password in ("hunter 2", "hu2"):
        with pytest.raises(InvalidValue, match="password: ") as error:
            from_json_value({"password": password}, Login, "login")
        assert password not in str(error.value)
    assert from_json_value({"password": "hunter2"}, Login, "login").password.get_secret_value() == "hunter2"


def test_required_excluded_field_is_rejected():
    class Account(BaseModel):
        pin: str = Field(exclude=True)

    with pytest.raises(InvalidValue, match="required field 'pin', which is excluded"):
        to_variables(Account(pin="1"))


def test_set_is_stored_in_sorted_order():
    assert to_json_value({"b", 10, "a", 9, (1,), None}, "v", annotation=set) == [9, 10, "a", "b", [1], None]


@pytest.mark.parametrize("value", [{1: 0, "1": 0}, {"1": 0, 1: 0}, {Kind.CARD: 0, "card": 0}])
def test_colliding_keys_are_rejected(value):
    with pytest.raises(InvalidValue, match="two keys that are both stored as"):
        to_json_value(value, "v", annotation=dict[int | str | Kind, int])


def test_undeclared_set_in_a_model_is_rejected():
    class Note(BaseModel):
        content: Any

    with pytest.raises(InvalidValue, match="variable content is of type set"):
        to_variables(Note(content={1}))


class Document(BaseModel, strict=True):
    content: bytes = Field(alias="body")
    due: datetime = DUE
    tags: set[str] = set()
    parts: list[Document] = []
    _size: int = 0

    def __init__(self, **fields):
        super().__init__(**fields)
        self._size = len(self.content)


class Temperature(BaseModel):
    kelvin: int

    def __init__(self, celsius):
        super().__init__(kelvin=celsius + 273)


class Digest(RootModel[bytes]):
    def __init__(self, root):
        super().__init__(root)


class Upload(BaseModel):
    content: bytes | None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def encode_text(cls, value):
        return value.encode() if isinstance(value, str) else value


def test_custom_init_runs_and_keeps_stored_types():
    document = Document(body=b"\xff", tags={"a"}, parts=[Document(body=b"abc")])
    result = from_json_value(to_json_value(document, "value"), Document, "value")
    assert result == document
    assert (result._size, result.parts[0]._size, result.due.tzinfo) == (1, 3, DUE.tzinfo)
    assert vars(result).keys() == Document.model_fields.keys()
    with pytest.raises(InvalidValue, match=r"parts\.0\.body: Field required"):
        from_json_value({"body": "", "parts": [{}]}, Document, "value")


@pytest.mark.parametrize("value", [Temperature(20), Digest(b"\xff"), Upload(content="hello"), Upload(content=None)])
def test_custom_init_or_validator_does_not_change_the_value(value):
    assert from_json_value(to_json_value(value, "value"), type(value), "value") == value


class AttachmentModel(BaseModel):
    content: bytes
    extra: Any = Field(alias="extraData")


@dataclasses.dataclass
class AttachmentDataclass:
    content: bytes
    extraData: Any


class AttachmentStruct(msgspec.Struct):
    content: bytes
    extra: Any = msgspec.field(name="extraData")


@pytest.mark.parametrize(
    "create",
    [
        lambda extra: AttachmentModel(content=b"a", extraData=extra),
        lambda extra: AttachmentDataclass(b"a", extra),
        lambda extra: AttachmentStruct(b"a", extra),
    ],
)
def test_bytes_declared_by_one_field_are_rejected_in_another(create):
    assert to_json_value(create([1]), "file") == {"content": "YQ==", "extraData": [1]}
    with pytest.raises(InvalidValue, match=r"file\['extraData'\]\[0\] is of type bytes"):
        to_json_value(create([b"b"]), "file")
