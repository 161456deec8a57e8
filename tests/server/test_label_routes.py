"""Labels in the HTTP API and the console."""

import towpath as tp


async def test_labels_are_set_and_shown(app, served, client):
    await app.deploy(tp.workflow("loan", tp.task("review")))
    await client.post("/api/v1/instances", json={"definitionID": "loan", "id": "a", "labels": {"order": 7, "old": 1}})
    path, body = "/api/v1/instances/a/labels", {"labels": {"old": None, "first_name": "<b>X</b>"}}
    async with served.client(token=False) as anonymous:
        assert (await anonymous.post(path, json=body)).status_code == 401
    assert (await client.post(path, json=body)).status_code == 204
    rejected = await client.post(path, json={"labels": {"order": "\0"}})
    assert rejected.is_client_error and "label 'order'" in rejected.text
    expected = {"order": "7", "first_name": "<b>X</b>"}
    assert (await client.get("/api/v1/instances/a")).json()["labels"] == expected
    assert (await client.get("/api/v1/instances")).json()["items"][0]["labels"] == expected
    page = (await client.get("/instances/a")).text
    assert ">first_name=&lt;b&gt;X&lt;/b&gt;" in page and "<b>X" not in page
