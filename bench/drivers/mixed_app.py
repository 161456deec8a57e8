"""The demo's order, the expense approval and the onboarding, with handlers that sleep 5 to 50 ms."""

import asyncio
import os
import time
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import towpath as tp
from towpath import demo

_EXAMPLES = Path(__file__).parents[2] / "examples"
DEFINITIONS = [demo.DEFINITION, *_EXAMPLES.glob("expense/*.yaml"), *_EXAMPLES.glob("onboarding/*.yaml")]
EVENTS = ("case.external.waiting", "instance.completed")
_RETRY_S = 0.02
_SYSTEMS = ("mail", "wiki")


class Case(NamedTuple):
    id: str
    definition_id: str
    context: dict[str, Any]
    sleep_s: float
    """Its handlers' sleep and its retry's delay, along the critical path."""
    expected_variables: dict[str, Any]
    """Variables that it must end with."""


def _get_sleep_s(case_id: str, step: str) -> float:
    return 0.005 + 0.045 * zlib.crc32(f"{case_id} {step}".encode()) / 2**32


def build_case(number: int, employee: str = "engineer") -> Case:
    """The three kinds take turns."""
    id = f"case-{number}"

    def sum_sleep_s(*steps: str) -> float:
        return sum(_get_sleep_s(id, step) for step in steps)

    if number % 3 == 0:
        path_s = sum_sleep_s("fraud", "courier", "post") + max(
            sum_sleep_s("charge", "charge") + _RETRY_S, sum_sleep_s("pack")
        )
        expected_variables = {"risk": "low", "receipt": 640, "packed": 2, "tracking": f"POST-{id}"}
        return Case(id, "demo-order", demo.build_sample_order(), path_s, expected_variables)
    if number % 3 == 1:
        claim = {"employee": employee, "amount": 9000, "deadline": (datetime.now(UTC) + timedelta(14)).isoformat()}
        return Case(id, "expense", claim, sum_sleep_s("approvers", "pay"), {"payment": 7500})
    path_s = sum_sleep_s("contract", "welcome") + max(map(sum_sleep_s, _SYSTEMS))
    issued = ["laptop", *(f"{id}@{system}" for system in _SYSTEMS)]
    return Case(id, "onboarding", {"hire": id, "systems": _SYSTEMS}, path_s, {"issued": issued})


def create_app(url: str | None = None) -> tp.App:
    """As in the examples, the order's handlers are mostly async and the others are plain."""
    app = tp.App(url)

    def sleep_blocking(job: tp.Job, step: str) -> None:
        time.sleep(_get_sleep_s(job.instance_id, step))

    async def sleep_async(job: tp.Job, step: str) -> None:
        await asyncio.sleep(_get_sleep_s(job.instance_id, step))

    @app.task("demo.check_fraud")
    async def check_fraud(job: tp.Job) -> str:
        await sleep_async(job, "fraud")
        return "low"

    @app.task("demo.charge_card", retry=tp.Retry(attempts=3, delay=_RETRY_S, jitter=False))
    async def charge_card(amount: int, job: tp.Job) -> int:
        await sleep_async(job, "charge")
        if job.attempt == 1:
            raise ConnectionError("the bank did not answer")
        return amount

    @app.task("demo.pack_items")
    def pack_items(items: list[str], job: tp.Job) -> int:
        sleep_blocking(job, "pack")
        return len(items)

    @app.task("demo.remind_warehouse")
    async def remind_warehouse(job: tp.Job) -> None:
        await sleep_async(job, "remind")

    @app.task("demo.book_courier")
    async def book_courier(job: tp.Job) -> None:
        await sleep_async(job, "courier")
        raise tp.TaskError("NO_COURIER")

    @app.task("demo.send_by_post")
    async def send_by_post(job: tp.Job) -> str:
        await sleep_async(job, "post")
        return f"POST-{job.instance_id}"

    @app.task
    def find_approvers(employee: str, job: tp.Job) -> dict:
        sleep_blocking(job, "approvers")
        return {"manager": f"{employee}-manager", "directors": ["finance", "operations", "technical"]}

    @app.task
    def pay(amount: int, job: tp.Job) -> int:
        sleep_blocking(job, "pay")
        return amount

    @app.task
    def send_contract(job: tp.Job) -> None:
        sleep_blocking(job, "contract")

    @app.task
    def create_account(hire: str, system: str) -> str:
        time.sleep(_get_sleep_s(hire, system))
        return f"{hire}@{system}"

    @app.task
    def welcome(job: tp.Job) -> None:
        sleep_blocking(job, "welcome")

    return app


if receiver_url := os.environ.get("BENCH_RECEIVER_URL"):
    # For `towpath worker` and `towpath serve`.
    app = create_app()
    app.outbox.post_to("bench", receiver_url, types=EVENTS)
