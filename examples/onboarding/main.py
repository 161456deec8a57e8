"""Onboards one hire, acting as the signing service and the IT desk."""

import asyncio
from pathlib import Path

import httpx
from handlers import app, callback_paths
from webhook import serve_webhook

import towpath as tp


async def sign_contract(run: tp.Run, webhook_url: str) -> None:
    while run.id not in callback_paths:
        await asyncio.sleep(0.02)
    async with httpx.AsyncClient(base_url=webhook_url, trust_env=False, timeout=30) as client:
        for attempt in ("first", "repeated"):
            response = await client.post(callback_paths[run.id], json={"signed": True})
            print(f"{attempt} callback: {response.status_code}")


async def issue_laptop(run: tp.Run) -> None:
    while True:
        children = {child.id for child in (await run.children()).items}
        for item in (await app.inbox("technician", ["it-desk"])).items:
            if item.instance_id in children:
                await app.run(item.instance_id).act(item.ticket, "issue", "laptop-0042", "technician", ["it-desk"])
                return
        await asyncio.sleep(0.02)


async def main() -> None:
    async with app, asyncio.timeout(120):
        for definition in Path(__file__).parent.glob("*.yaml"):
            await app.deploy(definition)
        with serve_webhook(app) as webhook_url:
            run = await app.start("onboarding", {"hire": "analyst", "systems": ["mail", "wiki"]})
            await sign_contract(run, webhook_url)
        await issue_laptop(run)
        print(f"{run.id} is {(await run.result()).state}")


if __name__ == "__main__":
    asyncio.run(main())
