"""A BPMN file with several processes, deployed over HTTP."""

from tests.support.bpmn_xml import build_document, build_extensions, build_process
from tests.support.http_api import API

XML = {"content-type": "application/xml"}
CALL = f"""<callActivity id='x' calledElement='child'>{build_extensions("<c:out variables='all'/>")}</callActivity>"""


def build_bpmn(step):
    return build_document(build_process(f"<startEvent id='i'/>{step}", "i t", id="child"), build_process(CALL, "s x e"))


async def test_all_processes_of_file_are_deployed_or_none(app, client):
    rejected = await client.post(f"{API}/definitions", content=build_bpmn("<complexGateway id='t'/>"), headers=XML)
    assert (rejected.status_code, "complexGateway" in rejected.text, await app.deployments()) == (422, True, [])

    app.task("t")(lambda: {"r": 3})
    deployed = await client.post(f"{API}/definitions", content=build_bpmn("<task id='t'/>"), headers=XML)
    body = deployed.json()
    assert (deployed.status_code, body["id"], [item["id"] for item in body["others"]]) == (201, "p", ["child"])
    assert ["waits for a handler" in item["message"] for item in body["warnings"]] == [True]
    assert (await (await app.start("p")).result(timeout=60)).context == {"r": 3}
    assert (
        await client.post(f"{API}/definitions", content=build_bpmn("<task id='t'/>"), headers=XML)
    ).status_code == 200
