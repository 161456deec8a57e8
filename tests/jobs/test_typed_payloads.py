"""A Pydantic model is accepted by each method that takes a payload, action data or variables."""

import sqlite3
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, Field

import towpath as tp
from towpath.testing import Simulation


class Loan(BaseModel):
    amount: Decimal = Field(gt=0, alias="loanAmount")
    due: datetime
    scans: dict[int, set[bytes]]


class Variables(BaseModel):
    loan: Loan


LOAN = Loan(loanAmount="9.90", due=datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Paris")), scans={1: {b"\xff"}})


def create_app(url):
    app, received = tp.App(url), []

    @app.task
    def record(loan: Loan) -> None:
        received.append((loan, loan.due.tzinfo))

    @app.task
    def load_loan():
        return LOAN

    @app.effect
    def set_loan(context):
        return Variables(loan=LOAN)

    return app, received


@pytest.mark.parametrize(
    ("block", "deliver"),
    [
        (tp.message("sent", into="loan"), lambda sim: sim.message("sent", payload=LOAN)),
        (tp.signal("sent", into="loan"), lambda sim: sim.signal("sent", LOAN)),
        (tp.wait("callback", into="loan"), lambda sim: sim.resume("callback", LOAN)),
        (tp.human("review", "approve", into="loan"), lambda sim: sim.act("review", "approve", LOAN)),
        (tp.task("remote", into="loan"), lambda sim: sim.complete("remote", LOAN)),
        (tp.assign(count=1), lambda sim: sim.retry("record", Variables(loan=LOAN))),
        (tp.task("load_loan", into="loan"), lambda sim: None),
        (tp.effect("set_loan"), lambda sim: None),
    ],
    ids=["message", "signal", "resume", "act", "complete", "retry", "unannotated", "effect"],
)
def test_simulation_accepts_a_model(block, deliver):
    app, received = create_app("memory://")
    with Simulation(app) as sim:
        sim.deploy(tp.workflow("flow", block, tp.task("record")))
        sim.start("flow")
        deliver(sim)
    assert received == [(LOAN, LOAN.due.tzinfo)]


def test_return_annotation_of_an_effect_declares_sets():
    app = tp.App("memory://")

    @app.effect
    def set_tags(context) -> dict[str, set[int]]:
        return {"tags": {2, 1}}

    with Simulation(app) as sim:
        sim.deploy(tp.workflow("flow", tp.effect(set_tags)))
        assert sim.start("flow").context == {"tags": [1, 2]}


def test_transaction_accepts_a_model(tmp_path):
    app, received = create_app(str(tmp_path / "app.db"))
    steps = tp.task("record"), tp.message("sent", key="key", into="loan"), tp.task("record", id="record_message")
    app.sync.deploy(tp.workflow("flow", *steps))
    with closing(sqlite3.connect(tmp_path / "app.db")) as connection, connection:
        run = app.sync.start("flow", {"loan": LOAN, "key": 1}, transaction=connection)
        app.sync.send("sent", key=1, payload=LOAN, transaction=connection)
    with app.sync:
        run.result(timeout=30)
    assert received == [(LOAN, LOAN.due.tzinfo)] * 2
