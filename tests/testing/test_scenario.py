import json
import re

import pytest

import towpath as tp
from tests.validation.sketch import parse_sketch
from towpath.testing import play_scenario, read_scenario, run_scenario

FLOW = parse_sketch("start>a>b>end")


def scenario(*steps, **fields):
    return {"definitions": [FLOW], "steps": list(steps), **fields}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (scenario({"complete": "a", "cancel": True}), "steps[0]: a step has one verb, and this has complete and"),
        (scenario({"compleet": "a"}), 'no verb; did you mean "complete"?'),
        (scenario({"complete": "a", "errorCode": "X"}), 'unknown field "errorCode"'),
        (scenario({"fail": "a"}), '"errorCode" is missing'),
        (scenario({"complete": "a", "expect": {"waitng": []}}), 'did you mean "waiting"?'),
        (scenario({"advance": "an hour"}), "steps[0].advance: "),
        (scenario({"again": 1}), "only an earlier step"),
        (scenario({"cancel": False}), "expected true"),
        (scenario("cancel"), "expected an object"),
        (scenario(now="tomorrow"), "now: "),
        (scenario(definitions=[]), "at least one definition"),
    ],
)
def test_scenario_error_includes_its_location(document, message):
    with pytest.raises(tp.InvalidDocument, match=re.escape(message)):
        read_scenario(document)


def test_paths_are_relative_to_the_scenario(tmp_path):
    (tmp_path / "flow.json").write_text(json.dumps(FLOW))
    (tmp_path / "case.yaml").write_text("definitions: [flow.json]\nsteps:\n- complete: a\n")
    assert [report.observed["waiting"] for report in run_scenario(tmp_path / "case.yaml")] == [["a"], ["b"]]


async def test_every_step_is_reported_with_strict_differences():
    expect = {"state": "failed", "waiting": ["a"], "context": {"n": [True], "same": 2.0, "gone": None}}
    document = scenario({"complete": "a", "expect": expect}, {"cancel": True}, context={"n": [1], "same": 2})
    start, first, second = [report async for report in play_scenario(read_scenario(document))]
    assert list(start.observed) == ["state", "waiting", "incidents", "context", "rejected"]
    assert first.differences == [
        'state: expected "FAILED", got "WAITING"',
        'waiting: expected ["a"], got ["b"]',
        "context.n: expected [true], got [1]",
        "context.gone: expected null, but it is absent",
    ]
    assert (second.number, second.description, second.differences) == (2, "cancel", [])


def test_run_scenario_fails_at_the_first_difference():
    with pytest.raises(AssertionError, match=r"step 1 \(complete b\) differs:\n  rejected: expected false, got true"):
        run_scenario(scenario({"complete": "b", "expect": {"rejected": False}}, {"complete": "nowhere"}))
