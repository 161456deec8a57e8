"""Takes one large claim through rework and the directors' vote, acting as each user in turn."""

import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path

from handlers import app

EXAMPLE_DIRECTORY = Path(__file__).parent


async def complete_user_task(actor: str, action: str, claim_id: str, data: object = None) -> None:
    """Do what a web page does: read the inbox of `actor`, then act on the ticket of the listed task."""
    async with asyncio.timeout(60):
        while True:
            instance_ids = {claim_id, *(child.id for child in (await app.run(claim_id).children()).items)}
            for item in (await app.inbox(actor)).items:
                if item.instance_id in instance_ids:
                    print(f"{actor} at {item.node_id}: {action}")
                    await app.run(item.instance_id).act(item.ticket, action, data, actor=actor)
                    return
            await asyncio.sleep(0.02)


async def main() -> None:
    async with app:
        await app.deploy(EXAMPLE_DIRECTORY / "director-vote.yaml")
        await app.deploy(EXAMPLE_DIRECTORY / "expense.yaml")
        deadline = datetime.now(UTC) + timedelta(days=14)
        request = {"employee": "engineer", "amount": 9000, "deadline": deadline.isoformat()}
        claim = await app.start("expense", request, requester="engineer")

        await complete_user_task("engineering-manager", "return", claim.id, "Leave out the hotel upgrade.")
        await complete_user_task("engineer", "resubmit", claim.id, {"amount": 7500})
        await complete_user_task("engineering-manager", "approve", claim.id)
        await complete_user_task("finance-director", "approve", claim.id)
        await complete_user_task("operations-director", "reject", claim.id)
        await complete_user_task("technical-director", "approve", claim.id)

        print(f"{claim.id} is {(await claim.result(timeout=60)).state}")


if __name__ == "__main__":
    asyncio.run(main())
