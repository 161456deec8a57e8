"""The filters of instances in the HTTP API and the console."""

import pytest
from lxml import html

from tests.support.flows import build_sequence, build_task, deploy_and_start
from tests.support.http_api import API, read_problem
from towpath.server.console import pages

CUSTOMER = 'a=b&c,"><i>%'
LABELS = [f"customer={CUSTOMER}", "tier=1"]


@pytest.fixture
def db_url():
    return "memory://"


@pytest.fixture
async def ended_instance(app, client):
    for id in "loan-1", "loan-2", "count":
        labels = {"customer": CUSTOMER, "tier": 2 if id == "count" else 1}
        await deploy_and_start(app, build_sequence(a=build_task("remote")), id=id, labels=labels)
    return await (await deploy_and_start(app, build_sequence(), id="other", requester="ann")).instance()


async def test_the_api_lists_and_counts_with_each_filter(client, ended_instance):
    waiting_ids, all_ids = {"loan-1", "loan-2", "count"}, {"loan-1", "loan-2", "count", "other"}
    cases = [
        ({"label": LABELS}, {"loan-1", "loan-2"}),
        ({"requester": "ann"}, {"other"}),
        ({"nodeID": "a", "state": "WAITING", "definitionID": "flow"}, waiting_ids),
        ({"definitionVersion": ended_instance.definition_version}, {"other"}),
        ({"idPrefix": "co"}, {"count"}),
        ({"incidents": "true"}, set()),
        ({"createdAfter": "2999-01-01"}, set()),
        ({"createdBefore": "2999-01-01T00:00:00+02:00"}, all_ids),
        ({"endedAfter": ended_instance.created_ms}, {"other"}),
        ({"endedBefore": "2999-01-01"}, {"other"}),
    ]
    for query, expected in cases:
        items = (await client.get(f"{API}/instances", params=query)).json()["items"]
        assert {item["id"] for item in items} == expected, query
        assert (await client.get(f"{API}/instance-count", params=query)).json() == {"count": len(expected)}, query


@pytest.mark.parametrize("path", ["instances", "instance-count"])
async def test_the_api_rejects_a_filter_that_it_cannot_apply(client, path):
    cases = {
        "label=customer": "name=value",
        "label=a=1&label=a=2": "two values",
        "labels=a=1": "no query parameter",
        "nodeID=a&nodeID=b": "more than once",
        "idPrefix=": "idPrefix",
        "endedAfter=soon": "ISO 8601",
    }
    for query, message in cases.items():
        response = await client.get(f"{API}/{path}?{query}")
        assert read_problem(response)[1] == "InvalidValue" and message in response.json()["detail"], query


async def test_the_console_keeps_the_filters_in_its_form_and_next_page(client, ended_instance, monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_SIZE", 1)
    response = await client.get("/instances", params={"label": [*LABELS, ""], "node": "a", "requester": ""})
    first_page = html.fromstring(response.text)
    second_page = html.fromstring((await client.get(first_page.xpath("//a[@rel='next']/@href")[0])).text)
    for page, id in (first_page, "loan-2"), (second_page, "loan-1"):
        assert page.xpath("//tbody/tr/td[1]//a/text()") == [id, *LABELS]
        assert page.xpath("//input[@name='label']/@value") == [*LABELS, ""]
        assert page.xpath("//details[@open]//input[@name='node']/@value") == ["a"]
    assert not second_page.xpath("//a[@rel='next']")
