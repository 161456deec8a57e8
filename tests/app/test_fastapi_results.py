"""A FastAPI route returns the results of the public API, with and without a response model."""

from decimal import Decimal
from typing import Any

import httpx
import pytest
from fastapi import FastAPI
from pydantic import BaseModel, TypeAdapter

import towpath as tp
from tests.support.flows import deploy_and_start


class Loan(BaseModel):
    amount: Decimal


class Overview(BaseModel):
    instance: tp.WorkflowInstance
    tasks: tp.Page[tp.InboxItem]


@pytest.fixture
async def results():
    """Each result with its type, by route name."""
    async with tp.App("memory://") as app:
        definition = tp.workflow("loan", tp.parallel(tp.human("review"), tp.timer("P1D"), tp.task("score")))
        run = await deploy_and_start(app, definition, Loan(amount="1.10"))
        instance, inbox = await run.instance(), await app.inbox()
        sent = await app.send("paid", key="1")
        yield {
            "instance": (instance, tp.WorkflowInstance),
            "optional": (instance, tp.InboxItem | tp.WorkflowInstance | None),
            "waiting": (instance.waiting, list[tp.Token]),
            "instances": (await app.instances(), tp.Page[tp.InstanceSummary]),
            "inbox": (inbox, tp.Page[tp.InboxItem]),
            "page": (inbox, tp.Page),
            "item": (inbox.items[0], tp.InboxItem),
            "history": (await run.history(), list[tp.ActivityLogEntry]),
            "sent": (sent, type(sent)),
            "deployment": (await app.deploy(definition), tp.Deployment),
            "nested": (Overview(instance=instance, tasks=inbox), Overview),
            "untyped": ({"instance": instance}, dict[str, Any]),
        }


def add_routes(api, name, result, annotation):
    def create_endpoint(**annotations):
        async def get_result():
            return result

        get_result.__annotations__ = annotations
        return get_result

    api.get(f"/{name}/plain")(create_endpoint())
    api.get(f"/{name}/annotated")(create_endpoint(**{"return": annotation}))
    api.get(f"/{name}/model", response_model=annotation)(create_endpoint())


async def test_routes_return_results(results):
    api, bodies = FastAPI(), {}
    for name, (result, annotation) in results.items():
        add_routes(api, name, result, annotation)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(api), base_url="http://test") as client:
        for name in results:
            bodies[name] = (await client.get(f"/{name}/plain")).json()
            for variant in ("annotated", "model"):
                assert (await client.get(f"/{name}/{variant}")).json() == bodies[name], (name, variant)
        schemas = (await client.get("/openapi.json")).json()["components"]["schemas"]
    assert (bodies["instance"]["state"], bodies["instance"]["context"]) == ("WAITING", {"amount": "1.10"})
    assert {"review", "score"} <= {token["position_node_id"] for token in bodies["waiting"]}
    assert bodies["inbox"] == bodies["nested"]["tasks"] == {"items": [bodies["item"]], "next_cursor": None}
    assert bodies["untyped"]["instance"] == bodies["instance"]
    assert schemas["InboxItem"]["properties"].keys() == bodies["item"].keys()
    assert TypeAdapter(tp.WorkflowInstance).validate_python(bodies["instance"]) == results["instance"][0]
    page_names = sorted(name for name in schemas if "Page" in name)
    assert page_names == ["Page", "Page_InboxItem_", "Page_InstanceSummary_"]
