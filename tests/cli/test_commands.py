import json
from pathlib import Path

import pytest

from towpath import definition_schema
from towpath.cli import COMMANDS

RUN = ("run", "order.json", "--handlers", "shop.py")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_json(towpath, command):
    shown = towpath(command, "--help")
    assert shown.status == 0 and "--json" in shown.out


def test_validate_reports_errors_as_json_and_text(towpath):
    valid = towpath("validate", "order.json", "--json")
    assert valid.status == 0
    assert valid.json == {"errors": [], "warnings": [], "derived": {"loopBackEdgeIDsBySplitNodeID": {}}}
    Path("bad.json").write_text(Path("order.json").read_text().replace('"taskType": "ship"', ""))
    invalid = towpath("validate", "bad.json", "--json")
    [error] = invalid.json["errors"]
    assert (invalid.status, invalid.json["derived"]) == (1, None)
    assert (error["code"], error["nodeID"], error["edgeID"]) == ("MISSING_REQUIRED_CONFIG_FIELD", "ship", None)
    assert "bad.json: error MISSING_REQUIRED_CONFIG_FIELD" in towpath("validate", "bad.json").out


@pytest.mark.parametrize("name", ["absent.json", "not-utf8-\udcff.json"])
def test_validate_reports_unreadable_file(towpath, name):
    unreadable = towpath("validate", name, "--json")
    assert (unreadable.status, unreadable.json["errors"][0]["code"]) == (1, "INVALID_DOCUMENT")


def test_schema_prints_definition_schema(towpath):
    assert towpath("schema").json == towpath("schema", "--json").json == json.loads(json.dumps(definition_schema()))


def test_run_plain_functions_with_a_context_file(towpath):
    Path("select.py").write_text("def charge(my_amount):\n    print('noise')\n    return my_amount\ndef ship(): ...\n")
    Path("context.yaml").write_text("my_amount: {in_cents: é}", encoding="utf-8")
    result = towpath("run", "order.json", "--handlers", "select.py", "--context", "context.yaml", "--json")
    assert (result.status, result.json["state"], result.json["definitionID"]) == (0, "SUCCEEDED", "order")
    assert result.json["context"]["the_receipt"] == {"in_cents": "é"}
    written_variables = [
        entry["detail"].get("variables") for entry in result.json["history"] if entry["nodeID"] == "charge"
    ]
    assert {"the_receipt": {"in_cents": "é"}} in written_variables
    assert result.err == "noise\n"


def test_incident_is_shown_retried_and_run_resumes(towpath):
    command = (*RUN, "--context", '{"amount": 0}', "--id", "o1")
    blocked = towpath(*command)
    assert blocked.status == 1 and "ZeroDivisionError" in blocked.err and blocked.err.count("\n") == 1
    assert "charge  not caught\n" in blocked.out
    assert "return 100 // amount" in towpath("show", "o1", "--app", "shop:app").out
    assert [item["id"] for item in towpath("list", "--incidents", "--db", "shop.db", "--json").json["items"]] == ["o1"]
    assert towpath("retry", "o1", "--db", "shop.db", "--context", '{"amount": 5}').out == "o1 is WAITING\n"
    assert towpath("retry", "o1", "--app", "shop.py:app").status == 1
    assert Path("charges").read_text() == "x"
    assert towpath(*command, "--json").json["context"] == {"amount": 5, "the_receipt": 20}


def test_run_times_out_without_waiting_for_its_job(towpath):
    result = towpath(*RUN, "--context", '{"amount": 1, "hold": true}', "--timeout", "0.1", "--id", "o1")
    assert result.status == 1 and "still waits at 'charge'" in result.err
    assert towpath("show", "o1", "--db", "shop.db", "--json").json["jobs"][0]["claimed"] is False


def test_deploy_start_list_show_cancel(towpath, monkeypatch):
    monkeypatch.setenv("TOWPATH_DB", "other.db")
    assert towpath("deploy", "order.json", "--json").json[0]["created"] is True
    assert towpath("start", "order", "--id", "a").out == "a\n"
    assert towpath("start", "order", "--id", "a", "--json").json["created"] is False
    towpath("start", "order", "--id", "b")
    shown = towpath("show", "a").out
    assert "no worker has claimed it" in shown and "due 2999-01-01T00:00:00Z, attached to charge" in shown
    first = towpath("list", "--limit", "1", "--json").json
    second = towpath("list", "--cursor", first["nextCursor"], "--json").json
    assert [item["id"] for item in first["items"] + second["items"]] == ["b", "a"]
    assert towpath("cancel", "a", "--reason", "by mistake").out == "a is CANCELLED\n"
    assert "cancelled: by mistake" in towpath("show", "a").out
    _, row = towpath("list", "--state", "cancelled", "--definition", "order").out.splitlines()
    assert row.split()[:3] == ["a", "order", "CANCELLED"]
    assert not Path("towpath.db").exists()


def test_deploy_reactivates_older_version(towpath):
    Path("new.json").write_text(Path("order.json").read_text().replace("2999", "2998"))
    versions = [towpath("deploy", file, "--json").json[0]["version"] for file in ("order.json", "new.json")]
    towpath("deploy", "order.json")
    assert towpath("start", "order", "--json").json["definitionVersion"] == versions[0] != versions[1]


def test_control_characters_and_markup_are_escaped(towpath):
    text = "[bold]:smile:\x1b[2J\x9b\n"
    towpath("deploy", "order.json")
    towpath("start", "order", "--id", "[red]x[/]", "--context", json.dumps({text: text}))
    towpath("cancel", "[red]x[/]", "--reason", text)
    shown = towpath("show", "[red]x[/]").out + towpath("list").out
    assert r"cancelled: [bold]:smile:\x1b[2J\x9b\n" in shown and "[red]x[/]  order" in shown
    assert "\x1b" not in shown and "\x9b" not in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lst"], "Unknown command"),
        (["list"], "there is no database at"),
        (["show", "a"], "there is no database at"),
        (["list", "--db", "mysql://"], "cannot use this 'mysql'"),
        (["deploy", "order.json", "absent.json"], "absent.json"),
        (["run", "order.json"], "no handler for 'charge', 'ship'"),
        (["run", "order.json", "--handlers", "absent.py"], "cannot import absent.py"),
        ([*RUN, "--context", "{amount: 1}"], "--context: line 1"),
        ([*RUN, "--context", "[]"], "must map names to values"),
        ([*RUN, "--timeout", "soon"], "--timeout"),
        ([*RUN, "--timeout", "nan"], "--timeout"),
        (["worker", "absent:app"], "No module named 'absent'"),
        (["worker", "broken:app"], "broken.py, line 2"),
        (["worker", "shop:charge"], "no towpath.App named 'charge'"),
        (["worker", "shop:app", "--concurrency", "0"], "at least 1"),
        (["simulate", "absent.json"], "absent.json"),
    ],
)
def test_invalid_input_prints_one_line_and_creates_no_database(towpath, project, arguments, cause):
    Path("broken.py").write_text("\n1 / 0")
    result = towpath(*arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert cause in result.err
    assert not list(project.glob("*.db"))


def test_simulate_reports_steps_and_mismatches(towpath):
    steps = [{"complete": "charge", "result": 1, "expect": {"state": "SUCCEEDED"}}, {"complete": "ship"}]
    Path("story.json").write_text(json.dumps({"definitions": ["order.json"], "steps": steps}))
    result = towpath("simulate", "story.json", "--json")
    assert [json.loads(line)["waiting"] for line in result.out.splitlines()] == [["charge", "late"], ["ship"], []]
    assert result.status == 1 and "step 1" in result.err and "SUCCEEDED" in result.err
    assert towpath("simulate", "story.json", "--json", "--db", "story.db", "--restart") == result
    assert [line.split()[0] for line in towpath("simulate", "story.json").out.splitlines()] == ["ok", "FAIL", "ok"]


def test_demo_succeeds_and_leaves_no_database(towpath, project):
    shown = towpath("demo")
    events = ["chose Check", "branched to", "attempt 1 failed", "timer fired", "branches joined", "caught the error"]
    assert shown.status == 0 and shown.out.endswith("is SUCCEEDED\n")
    assert [shown.out.count(event) for event in events] == [1] * len(events)
    assert "stopped" not in shown.out and not list(project.glob("*.db"))
