"""Handlers with Pydantic models and other annotated types, and the checks of their annotations."""

import dataclasses
import numbers
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, NoReturn, TypeIs
from uuid import UUID

import msgspec
import pytest
from pydantic import BaseModel, Field, HttpUrl, RootModel, SecretStr

import towpath as tp
from tests.support.flows import deploy_and_start, wait_for_context


class Loan(BaseModel):
    amount: Decimal = Field(gt=0, alias="loanAmount")


class Login(BaseModel):
    password: SecretStr


class Patch(msgspec.Struct):
    count: int | msgspec.UnsetType = msgspec.UNSET


class Attachment(BaseModel):
    content: bytes | str


type Tree = list[Tree] | int


class Connection:
    pass


@dataclasses.dataclass
class Session:
    connection: Connection


async def test_values_pass_from_handler_to_handler(db_url):
    app, received = tp.App(db_url), []

    @app.task
    def double(loan: Loan) -> Loan:
        return Loan(loanAmount=loan.amount * 2)

    @app.task
    def index() -> dict[UUID, set[bytes]]:
        return {UUID(int=1): {b"\xff", b"a"}}

    @app.task
    def record(loan: Loan, files: dict[UUID, set[bytes]], count: Annotated[int, Field(gt=0)]) -> None:
        received.extend([loan, files, count])

    definition = tp.workflow(
        "flow",
        tp.task(double, into="loan"),
        tp.task(index, into="files"),
        tp.assign(total=tp.var("loan.loanAmount") + 0.1),
        tp.assign(limit=Loan(loanAmount="9.90")),
        tp.assign(margin=tp.var("limit.loanAmount") - 1),
        tp.task(record),
    )
    async with app:
        variables = {"loan": Loan(loanAmount="0.10"), "count": 1}
        context = await wait_for_context(await deploy_and_start(app, definition, variables))
    assert received == [Loan(loanAmount="0.20"), {UUID(int=1): {b"\xff", b"a"}}, 1]
    assert (context["loan"], context["total"]) == ({"loanAmount": "0.20"}, "0.30")
    assert (context["limit"], context["margin"]) == ({"loanAmount": "9.90"}, "8.90")


async def test_violated_constraint_is_an_incident():
    app = tp.App("memory://")

    @app.task
    def pay(loan: Loan):
        pytest.fail("the handler was called")

    async with app:
        run = await deploy_and_start(app, tp.workflow("flow", tp.task(pay)), {"loan": {"loanAmount": -1}})
        with pytest.raises(tp.RunBlocked, match=r"INVALID_INPUT.*loanAmount: Input should be greater than 0"):
            await wait_for_context(run)


def register_handler(**annotations):
    def handle(value): ...

    handle.__annotations__ = annotations
    app = tp.App("memory://")
    app.task(handle)
    return app


@pytest.mark.parametrize(
    "annotation",
    [Connection, list[Connection], Session, socket.socket | None, Callable[[], int], Iterator[int], Loan | Connection],
)
@pytest.mark.parametrize(("name", "subject"), [("value", "parameter 'value'"), ("return", "return annotation")])
def test_unsupported_annotation_fails_at_registration(annotation, name, subject):
    with pytest.raises(tp.InvalidValue, match=f"{subject} of the handler of 'handle'.* is not supported"):
        register_handler(**{name: annotation})


@pytest.mark.parametrize(("annotation", "reason"), [(Login, "is a secret"), (dict[tuple[int, int], int], "JSON key")])
def test_result_that_cannot_be_stored_fails_at_registration(annotation, reason):
    with pytest.raises(tp.InvalidValue, match=reason):
        register_handler(**{"return": annotation})


@pytest.mark.parametrize(
    ("annotation", "name", "reason"),
    [
        (Attachment, "value", "str and bytes"),
        (Attachment, "return", "str and bytes"),
        (Tree, "value", "refer to itself"),
    ],
)
def test_ambiguous_or_recursive_annotation_fails_at_registration(annotation, name, reason):
    with pytest.raises(tp.InvalidValue, match=reason):
        register_handler(**{name: annotation})


def test_supported_annotations_are_accepted():
    annotations = [Any, object, None, Iterable[int], Sequence[Loan], Mapping[int, bytes], Literal["a"], HttpUrl]
    for annotation in [*annotations, RootModel[set[int]], tuple[int, ...], int | None, "Undefined"]:
        assert "handle" in register_handler(value=annotation, **{"return": annotation}).settings.tasks
    for annotation in (NoReturn, Awaitable[Loan], numbers.Number, TypeIs[Connection], Patch):
        assert "handle" in register_handler(value=Login, **{"return": annotation}).settings.tasks


async def test_forward_reference_is_checked_before_the_call():
    app, calls = tp.App("memory://"), []

    @app.task
    def read(item: Item) -> Item:
        return item

    @app.task
    def connect() -> Client:
        calls.append("connect")

    class Item(BaseModel):
        tags: set[int]

    async with app:

        class Client:
            pass

        definition = tp.workflow("flow", tp.task(read, into="copy"), tp.task(connect))
        run = await deploy_and_start(app, definition, {"item": Item(tags={2, 1})})
        with pytest.raises(tp.RunBlocked, match=r"INVALID_INPUT.*return annotation.*Client"):
            await wait_for_context(run)
        assert ((await run.instance()).context["copy"], calls) == ({"tags": [1, 2]}, [])


async def test_forward_reference_is_checked_when_the_app_opens():
    app = tp.App("memory://")

    @app.task
    def connect(client: Client): ...

    class Client:
        pass

    with pytest.raises(tp.InvalidValue, match="parameter 'client'"):
        await app.open(work=True)


def test_pydantic_is_not_imported():
    program = """
import dataclasses, sys, towpath as tp

@dataclasses.dataclass
class Item:
    tags: set[int]

app = tp.App("memory://")

@app.task
def copy(item: Item) -> Item:
    return item

app.sync.deploy(tp.workflow("flow", tp.task(copy, into="copy")))
app.sync.start("flow", {"item": Item({1})})
app.sync.close()
print([name for name in sys.modules if "pydantic" in name.partition(".")[0]])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
