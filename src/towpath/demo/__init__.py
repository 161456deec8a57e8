"""The order workflow of `towpath demo`, with stub handlers for a bank, a warehouse and two couriers."""

import asyncio
import time
from pathlib import Path

from towpath.app.app import App
from towpath.services.jobs.handlers import Job, Retry, TaskError

DEFINITION = Path(__file__).with_name("order.yaml")


def build_sample_order() -> dict[str, object]:
    return {"customer": "C-1042", "amount": 640, "items": ["kettle", "teapot"]}


def create_demo_app(url: str) -> App:
    """The task types have a prefix, so that the demo claims no other jobs in a shared database."""
    app = App(url)

    @app.task("demo.check_fraud")
    async def check_fraud(amount: int) -> str:
        await asyncio.sleep(0.1)
        return "low" if amount < 5000 else "high"

    @app.task("demo.charge_card", retry=Retry(attempts=3, delay=0.3, jitter=False))
    async def charge_card(amount: int, job: Job) -> dict[str, object]:
        await asyncio.sleep(0.1)
        if job.attempt == 1:
            raise ConnectionError("the bank did not answer")
        return {"charged": amount, "reference": job.key[:8]}

    @app.task("demo.pack_items")
    def pack_items(items: list[str]) -> int:
        time.sleep(0.5 * len(items))  # A plain function runs in a thread, so it may block.
        return len(items)

    @app.task("demo.remind_warehouse")
    async def remind_warehouse() -> bool:
        return True

    @app.task("demo.book_courier")
    async def book_courier() -> None:
        raise TaskError("NO_COURIER", "no courier is free today")

    @app.task("demo.send_by_post")
    async def send_by_post(customer: str) -> str:
        return f"POST-{customer}"

    return app
