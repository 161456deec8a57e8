from tests.support.shops import Shop


async def test_one_uvicorn_process_queues_and_ships(tmp_path):
    shop = Shop("fastapi_shop", tmp_path)
    async with shop.run_servers("uvicorn --fd {fd} shop:api") as client:
        await shop.assert_orders_commit_and_roll_back(client)
        instance = (await client.get("/orders/1/workflow")).json()
        assert (instance["state"], instance["context"]) == ("SUCCEEDED", {"order_id": 1})
        assert (await client.get("/orders/2/workflow")).status_code == 404
        assert [item["id"] for item in (await client.get("/workflows")).json()["items"]] == ["order-1"]
        assert "WorkflowInstance" in (await client.get("/openapi.json")).json()["components"]["schemas"]
