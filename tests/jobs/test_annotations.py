"""Annotations with names that exist only for a type checker."""

import runpy

import pytest

import towpath as tp
from tests.support.flows import build_sequence, build_task, deploy_and_start, wait_for_context

HANDLERS_SOURCE = """
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import datetime as dt
    from collections.abc import Sequence
    from decimal import Decimal as Money
    from missing_package import Client, Invoice
    import towpath
    from towpath import OutboxEvent

lazy from uuid import UUID

def convert(prices: Sequence[Money], day: dt.date, id: UUID, work: towpath.Job, client: Client | None = None):
    return [type(value).__name__ for value in (prices[0], day, id, work, client)]

def bill(invoice: Invoice = None):
    return "called"

def subscribe(event: OutboxEvent) -> Invoice:
    pass

def add_flag(context: Invoice) -> Invoice:
    return {"flag": True}
"""


@pytest.fixture(params=["", "from __future__ import annotations"])
def handlers(request, tmp_path):
    path = tmp_path / "handlers.py"
    path.write_text(request.param + HANDLERS_SOURCE)
    return runpy.run_path(str(path))


async def test_names_imported_under_type_checking_convert_arguments(handlers):
    app = tp.App("memory://")
    app.task(handlers["convert"])
    app.effect(handlers["add_flag"])
    app.on("instance.completed")(handlers["subscribe"])
    definition = tp.workflow("flow", tp.task(handlers["convert"], into="types"), tp.effect(handlers["add_flag"]))
    async with app:
        context = await wait_for_context(
            await deploy_and_start(app, definition, {"prices": ["1.10"], "day": "2030-01-02", "id": "0" * 32})
        )
    assert (context["types"], context["flag"]) == (["Decimal", "date", "UUID", "Job", "NoneType"], True)


async def test_variable_for_an_unresolvable_annotation_is_an_incident(handlers):
    app = tp.App("memory://")
    app.task("work")(handlers["bill"])
    async with app:
        with pytest.raises(tp.RunBlocked, match=r"INVALID_INPUT.*'invoice'.*missing_package"):
            await wait_for_context(await deploy_and_start(app, build_sequence(a=build_task()), {"invoice": {}}))
