import runpy
from pathlib import Path

import httpx
import pytest

import towpath as tp

EXAMPLE = Path(__file__).parents[2] / "examples" / "onboarding"
HIRE = {"hire": "analyst", "systems": ["mail", "wiki"]}


@pytest.fixture
def sim(simulate_example):
    with simulate_example("onboarding") as sim:
        assert sim.start("onboarding", HIRE).waiting == ["signature"]
        yield sim


def test_main_completes_the_onboarding(run_main):
    _, *lines, outcome = run_main("onboarding")
    welcome = "welcome, analyst: laptop-0042, analyst@mail, analyst@wiki"
    assert lines == ["first callback: 204", "repeated callback: 404", welcome]
    assert outcome.endswith(" is SUCCEEDED")


def test_the_welcome_waits_for_every_child(sim):
    sim.advance("P6D")
    assert sim.resume("signature", {"signed": True}).waiting == ["equipment/hand_over", "prepare"]
    assert sim.advance("P30D").state == "WAITING"
    assert sim.act("equipment/hand_over", "issue", "laptop-1", "analyst").rejected
    assert sim.act("equipment/hand_over", "issue", None, "technician", ["it-desk"]).rejected
    done = sim.act("equipment/hand_over", "issue", "laptop-1", "technician", ["it-desk"])
    assert (done.state, done.context["issued"]) == ("SUCCEEDED", ["laptop-1", "analyst@mail", "analyst@wiki"])


def test_signature_times_out_after_seven_days(sim):
    assert sim.advance("P7D").state == "FAILED"
    assert sim.resume("signature", {"signed": True}).rejected
    assert sim.instance().error.code == "UNANSWERED"


@pytest.mark.parametrize("answer", [{"signed": False}, {"signed": "no"}, None])
def test_payload_without_a_signature_declines(sim, answer):
    assert sim.resume("signature", answer).waiting == []
    assert sim.instance().error.code == "DECLINED"


async def test_bad_requests_leave_the_wait_open():
    serve_webhook = runpy.run_path(str(EXAMPLE / "webhook.py"))["serve_webhook"]
    async with tp.App("memory://") as app:
        nodes = {"start": {"nodeType": "START"}, "wait": {"nodeType": "WAIT"}, "end": {"nodeType": "END"}}
        edges = [{"sourceNodeID": a, "destinationNodeID": b} for a, b in [("start", "wait"), ("wait", "end")]]
        await app.deploy({"id": "hook", "nodes": nodes, "edges": edges})
        [token] = (await (await app.start("hook")).instance()).waiting
        path = f"/signed/{token.wait.key}"
        with serve_webhook(app) as url:
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
                requests = [("/signed/wrong", "{}"), (path, "{"), (path, "NaN"), (path, "{}")]
                statuses = [(await client.post(target, content=body)).status_code for target, body in requests]
    assert statuses == [404, 400, 400, 204]
