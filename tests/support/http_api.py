"""Definitions and checks that the tests of the HTTP API share."""

from tests.support.flows import build_sequence, build_task

API = "/api/v1"
WORK = build_sequence("work", a=build_task(result="answer"))
REVIEW = build_sequence("review", a={"nodeType": "STATE", "config": {"candidateGroups": ["finance"]}})
REVIEW["edges"][1]["action"] = "approve"
SIGNING = build_sequence(
    "signing", a={"nodeType": "WAIT", "config": {"onResolve": "signed", "resultVariable": "answer"}}
)
SIGNING["edges"][1]["action"] = "signed"


def read_problem(response):
    """Return the status and the code of a problem+json response."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]
