"""A handler reads back what a start with a declared input was given, whatever the types of its fields."""

import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, TypedDict
from uuid import UUID

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, Field

import towpath as tp


class Priority(enum.IntEnum):
    HIGH = 1


class Line(pydantic.BaseModel):
    unit_price: Decimal = Field(alias="unitPrice")
    due: date | None = None


class Tagged(TypedDict):
    tags: set[int]


@dataclass
class Signed:
    signature: bytes = b"\xff"


def create_model(annotation, default=..., **config):
    return pydantic.create_model("Input", __config__=config, value=(annotation, default))


async def read_back(model, context, has_model):
    """Return the argument of a handler whose parameter is a field of the input, of type `model`."""
    received = []
    async with tp.App("memory://") as app:

        @app.task("read")
        async def read(argument: model):
            received.append(argument)

        class Outer(TypedDict):
            argument: model

        definition = tp.workflow("typed", tp.task("read"), input=Outer)
        await app.deploy(definition if has_model else tp.definition_to_dict(definition))
        await (await app.start("typed", {"argument": context})).result(timeout=10)
    return received[0]


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize(
    ("model", "context"),
    [
        (create_model(set[int]), {"value": {1, 2}}),
        (create_model(Annotated[bytes, Field(max_length=3)]), {"value": b"\xff\0a"}),
        (create_model(dict[UUID, Decimal]), {"value": {UUID(int=1): Decimal("1.10")}}),
        (create_model(dict[Priority, list[Line]]), {"value": {Priority.HIGH: [{"unitPrice": "1.50"}]}}),
        (create_model(pydantic.HttpUrl), {"value": "https://example.com/ü"}),
        (create_model(set[int], {1}), {}),
        (create_model(Path, Path("a")), {}),
        (create_model(int, Field(3, alias="Value"), populate_by_name=True, extra="ignore"), {"value": 1}),
        (create_model(Decimal, Field(validation_alias=AliasChoices("first", "second"))), {"second": "1.10"}),
        (create_model(int, Field(validation_alias=AliasPath("values", 0))), {"values": [1]}),
        (Tagged, {"tags": {1}}),
        (Signed, {}),
    ],
)
async def test_handler_reads_back_the_input(model, context, has_model):
    assert await read_back(model, context, has_model) == pydantic.TypeAdapter(model).validate_python(context)


async def test_undeclared_set_is_rejected():
    with pytest.raises(tp.InvalidValue, match="is of type set"):
        await read_back(create_model(list[int]), {"value": {1}}, has_model=False)
