"""The commands for messages, user tasks, WAIT nodes and child instances."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import towpath as tp
from tests.support.event_subprocesses import add_event_subprocess
from tests.support.flows import build_sequence, build_task

ESCAPES = "\x1b[2J\x9b\x07"
SHIP_LATE = """def ship():
    while not app.sync.instances(with_incidents=True).items:
        time.sleep(0.01)
    time.sleep(0.6)  # `run` polls the children twice during this delay."""


def write_definition(id, config, *, kind="STATE", actions=(None,), copies=0, **fields):
    """Write a definition with one node between START and END, or with `copies` of it in parallel branches."""
    node = {"nodeType": kind, "config": config, **fields}
    nodes = {"start": {"nodeType": "START"}, "end": {"nodeType": "END"}}
    if copies:
        names = [f"step{n}" for n in range(copies)]
        gateway = {"nodeType": "GATEWAY", "gatewayType": "AND"}
        nodes["fork"] = gateway | {"mode": "SPLIT", "joinNodeID": "join"}
        nodes["join"] = gateway | {"mode": "JOIN", "splitNodeID": "fork"}
        edges, before, after = [("start", "fork", None), ("join", "end", None)], "fork", "join"
    else:
        names, edges, before, after = ["step"], [], "start", "end"
    for name in names:
        nodes[name] = node
        edges += [(before, name, None), *((name, after, action) for action in actions)]
    listed = [dict(zip(("sourceNodeID", "destinationNodeID", "action"), edge, strict=True)) for edge in edges]
    Path(f"{id}.json").write_text(json.dumps({"id": id, "nodes": nodes, "edges": listed}))
    return f"{id}.json"


def write_parent_definition(child, **spec):
    return write_definition("parent", {"children": [{"definitionID": child, **spec}]}, kind="SUBPROCESS")


def is_rejected(result, cause):
    return (result.status, result.out, result.err.count("\n")) == (1, "", 1) and cause in result.err


@pytest.fixture
def start_instance(towpath):
    def start(*files, context=None):
        assert towpath("deploy", *files).err == ""
        assert towpath("start", Path(files[0]).stem, "--id", "i", "--context", json.dumps(context or {})).out == "i\n"

    return start


@pytest.fixture
def payment(start_instance):
    config = {"messageName": "paid", "correlationKey": "order", "resultVariable": "got"}
    start_instance(write_definition("payment", config, kind="EVENT", eventType="MESSAGE"), context={"order": 7})


def test_message_is_delivered_once(towpath, payment):
    assert "message paid with key 7" in towpath("show", "i").out
    command = ("send", "paid", "--key", "7", "--payload", "12.5", "--id", "m")
    assert towpath(*command).out == "delivered to i\n"
    assert is_rejected(towpath(*command), "already accepted")
    conflict = towpath("send", "shipped", "--id", "m")
    assert conflict.status == 3 and "was already used for a message with a different name" in conflict.err
    assert "received message paid, got = 12.5" in towpath("show", "i").out


def test_buffered_messages_are_listed_with_escaped_payload(towpath, payment):
    sent = towpath("send", "paid", "--key", "8", "--payload", json.dumps(ESCAPES), "--json")
    assert sent.json == {"outcome": "kept", "instanceIDs": []}
    listed = towpath("messages").out
    assert listed.splitlines()[1].split()[:2] == ["paid", "8"] and not set(listed) & set("\x1b\x9b\x07")
    assert towpath("messages", "--json").json["items"][0]["payload"] == ESCAPES
    assert towpath("messages", "--expired").err == "No expired messages.\n"
    towpath("send", "brief", "--ttl", "0.001")
    while not (expired := towpath("messages", "--expired", "--json").json["items"]):
        pass
    assert [item["name"] for item in expired] == ["brief"]


def test_send_targets_one_instance(towpath, payment):
    assert towpath("send", "other", "--instance", "i").out == "buffered until i subscribes to it\n"
    Path("2030.yaml").write_text("by: card")
    assert towpath("send", "paid", "--instance", "i", "--payload", "2030.yaml").out == "delivered to i\n"
    assert towpath("show", "i", "--json").json["context"]["got"] == {"by": "card"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("send", "paid", "--ttl", "0"), "paid"),
        (("send", "paid", "--ttl", "soon"), "--ttl"),
        (("send", "paid", "--payload", "word"), "double quotes"),
        (("send", "paid", "--instance", "i", "--key", "7"), "--instance takes no"),
        (("send", "paid", "--instance", "absent"), "absent"),
        (("signal", ESCAPES), "signal name"),
        (("resume", "nonsense"), "token"),
        (("resume", "a.b", "--expire", "--payload", "1"), "--expire takes no"),
        (("act", "i", "approve"), "no open user task"),
        (("submit", "i"), "not a DRAFT"),
        (("inbox", "--limit", "0"), "limit"),
        (("list", "--parent", "absent"), "absent"),
    ],
)
def test_invalid_arguments_are_rejected_with_cause(towpath, payment, arguments, cause):
    result = towpath(*arguments)
    assert is_rejected(result, cause) and "\x1b" not in result.err


def test_signal_is_delivered_once_worker_runs(towpath, start_instance):
    file = write_definition("pause", {"signalName": "go", "resultVariable": "got"}, kind="EVENT", eventType="SIGNAL")
    start_instance(file)
    assert towpath("signal", "go", "--payload", "true", "--json").json == {"startedIDs": []}
    assert "received signal go, got = true" in towpath("run", file, "--id", "i").out


def test_inbox_lists_user_task_and_act_checks_candidates(towpath, start_instance):
    config = {"assignee": "manager", "candidateGroups": ["finance"], "resultVariable": "note"}
    start_instance(write_definition("claim", config, actions=("approve", "reject")))
    assert re.search(r"i +claim +step +manager or group finance +approve, reject", towpath("inbox").out)
    assert towpath("inbox", "--assignee", "clerk").err == "No open user tasks.\n"
    [item] = towpath("inbox", "--assignee", "clerk", "--group", "it", "--group", "finance", "--json").json["items"]
    assert f"manager or group finance to act (approve, reject), ticket {item['ticket']}" in towpath("show", "i").out
    [waiting] = towpath("show", "i", "--json").json["waiting"]
    assert (waiting["ticket"], waiting["candidateGroups"]) == (item["ticket"], ["finance"])
    assert is_rejected(towpath("act", "i", "approve", "--actor", "clerk"), "neither the assignee")
    assert is_rejected(towpath("act", "i", "aprove", "--actor", "manager"), "'approve', 'reject'")
    acted = towpath("act", "i", "reject", "--actor", "clerk", "--group", "finance", "--data", '"no receipt"')
    assert acted.out == "i is SUCCEEDED\n"
    assert 'action reject, by clerk, note = "no receipt"' in towpath("show", "i").out


def test_act_checks_revision_and_keeps_comment_in_history(towpath, start_instance):
    start_instance(write_definition("claim", {}, actions=("approve",)))
    [item] = towpath("inbox", "--json").json["items"]
    with tp.App("towpath.db").sync as app:
        app.run("i").set_variables({"amount": 4999})
    assert is_rejected(towpath("act", "i", "approve", "--revision", item["revision"]), "'amount' changed")
    [item] = towpath("inbox", "--json").json["items"]
    assert towpath("act", "i", "approve", "--revision", item["revision"], "--data", '"1.50"').status == 0
    assert 'action approve, with "1.50"' in towpath("show", "i").out


def test_act_requires_selection_among_several_user_tasks(towpath, start_instance):
    start_instance(write_definition("three", {}, actions=("ok",), copies=3))
    assert is_rejected(towpath("act", "i", "ok"), "--node step0 or --node step1 or --node step2")
    assert towpath("act", "i", "ok", "--node", "step1").out == "i is WAITING\n"
    ticket = towpath("inbox", "--json").json["items"][0]["ticket"]
    assert towpath("act", "i", "ok", "--ticket", ticket).status == 0
    assert is_rejected(towpath("act", "i", "ok", "--ticket", ticket), "no such user task")
    assert towpath("act", "i", "ok", "--json").json["state"] == "SUCCEEDED"


@pytest.mark.parametrize(
    ("options", "line"), [(("--payload", "[1]"), "callback received, got = [1]"), (("--expire",), "timed out")]
)
def test_resume_resolves_or_expires_wait(towpath, start_instance, options, line):
    config = {"timeout": "P1D", "onTimeout": "late", "resultVariable": "got"}
    start_instance(write_definition("hook", config, kind="WAIT", actions=("ok", "late")))
    [token] = re.findall(r"a callback with token (\S+), times out 20", towpath("show", "i").out)
    assert towpath("resume", token, *options).out == "i is SUCCEEDED\n"
    assert line in towpath("show", "i").out
    assert is_rejected(towpath("resume", token), "token")


def test_expiring_wait_without_on_timeout_is_an_error(towpath, start_instance):
    start_instance(write_definition("hook", {}, kind="WAIT"))
    token = towpath("show", "i", "--json").json["waiting"][0]["key"]
    assert is_rejected(towpath("resume", token, "--expire"), "no onTimeout")


def test_children_are_shown_submitted_and_resume_their_parent(towpath, start_instance):
    files = (
        write_parent_definition("form", forEach="items", autoSubmit=False),
        write_definition("form", {}, actions=("ok",)),
    )
    start_instance(*files, context={"items": [1, 2]})
    first, second = (item["id"] for item in towpath("list", "--parent", "i", "--json").json["items"])
    assert "Parent: i\n" in towpath("show", first).out
    assert towpath("submit", first, "--context", '{"a": 1}', "--json").json["context"] == {"item": 1, "a": 1}
    towpath("act", first, "ok")
    shown = towpath("show", "i").out
    assert "spawned 2 children of form" in shown and f"child {first} succeeded" in shown
    assert "all its children to succeed, 1 succeeded, 1 unfinished" in shown and f"{second}  form  DRAFT" in shown
    towpath("submit", second)
    towpath("act", second, "ok")
    assert "continued to end" in towpath("show", "i").out


def test_show_prints_command_for_next_page_of_children(towpath, start_instance):
    start_instance(
        write_parent_definition("form", forEach="items"),
        write_definition("form", {}, actions=("ok",)),
        context={"items": [0] * 101},
    )
    [arguments] = re.findall(r"For more: towpath (.*)", towpath("show", "i").out)
    assert len(towpath(*arguments.split(), "--json").json["items"]) == 1


def test_run_checks_children_before_it_starts(towpath):
    parent = write_parent_definition("order", formMap={"amount": "amount"})
    assert is_rejected(towpath("run", parent), "child 'order', which is not deployed")
    missing = "no handler for 'charge' (in 'order'), 'ship' (in 'order')"
    assert is_rejected(towpath("run", parent, "order.json"), missing)
    assert not Path("towpath.db").exists()
    towpath("deploy", "order.json")
    assert is_rejected(towpath("run", parent), missing)
    assert towpath("list", "--json").json["items"] == []
    options = ("--handlers", "shop.py", "--context", '{"amount": 5}', "--json")
    for arguments in ("--db", "towpath.db"), ("order.json", "--db", "memory://"):
        [child] = towpath("run", parent, *arguments, *options).json["children"]["items"]
        assert (child["definitionID"], child["state"]) == ("order", "SUCCEEDED")


def run_with_children(towpath, amounts, *, has_grandparent=False, timeout="60", **config):
    """A child with the amount 0 has an incident."""
    children = [{"definitionID": "order", "forEach": "amounts", "itemVariable": "amount"}]
    files = [write_definition("family", {"children": children, **config}, kind="SUBPROCESS"), "order.json"]
    if has_grandparent:
        files.insert(0, write_parent_definition("family", formMap={"amounts": "amounts"}))
    context = json.dumps({"amounts": amounts})
    return towpath("run", *files, "--handlers", "shop.py", "--context", context, "--id", "i", "--timeout", timeout)


@pytest.mark.parametrize(
    ("amounts", "options"),
    [([5, 0], {"has_grandparent": True}), ([0, 5], {"join": "any", "maxParallel": 1}), ([0, 5], {"join": "settled"})],
)
def test_run_exits_on_incident_of_blocking_child(towpath, amounts, options):
    result = run_with_children(towpath, amounts, **options)
    assert result.status == 1 and "i is WAITING" in result.out
    [child] = re.findall(r"waits for its descendant '(\w+)', which has an incident at 'charge'", result.err)
    towpath("retry", child, "--context", '{"amount": 1}', "--db", "shop.db")
    assert run_with_children(towpath, amounts, **options).status == 0


def test_run_continues_while_other_children_can_satisfy_join(towpath):
    Path("shop.py").write_text(Path("shop.py").read_text().replace("def ship():\n    pass", SHIP_LATE))
    assert run_with_children(towpath, [0, 5], join="any").status == 0


def test_prune_and_erase(towpath, start_instance):
    start_instance(
        write_parent_definition("form", formMap={"a": "a"}),
        write_definition("form", {}, actions=("ok",)),
        context={"a": "private"},
    )
    assert is_rejected(towpath("erase", "i"), "has not ended")
    [child] = towpath("list", "--parent", "i", "--json").json["items"]
    towpath("act", child["id"], "ok")
    assert is_rejected(towpath("erase", child["id"]), "erase 'i'")
    assert towpath("erase", "i", "--json").json == {"erased": 2}
    shown = towpath("show", "i").out
    assert "i is SUCCEEDED" in shown and "private" not in shown
    assert is_rejected(towpath("prune", "--older-than", "90"), "ISO 8601")
    assert towpath("prune", "--older-than", "P1D", "--json").json["trees"] == 0
    counts = "trees 1, instances 2, expired messages 0\n"
    assert towpath("prune", "--older-than", "PT0S", "--dry-run").out == f"Would remove: {counts}"
    assert towpath("prune", "--older-than", "PT0S").out == f"Removed: {counts}"
    for command in ("show", "i"), ("erase", "i"), ("start", "parent", "--id", "i"):
        assert is_rejected(towpath(*command), "was pruned")


def test_run_reports_a_failed_attempt_while_it_still_runs(spawn):
    Path("flaky.py").write_text("def charge():\n    raise OSError('bank is down')\ndef ship(): ...\n")
    process = spawn("run", "order.json", "--handlers", "flaky.py")
    assert re.search("attempt 1 of 'charge'.*bank is down", process.stderr.readline())
    assert process.poll() is None


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://absent:hunter2@{address}/absent",
        "postgresql://absent:a/hunter2#@b@{address}/absent",
        "postgresql://{address}/absent?password=hunter2",
        "postgresql://absent:hunter2@{address}/absent?sslmode=wrong",
        "postgresql+asyncpg://absent:hunter2@{address}/absent",
        "postgresql:/absent:hunter2@{address}/absent",
        "password=hunter2 dbname=absent",
    ],
)
def test_database_password_is_never_printed(towpath, postgres, url):
    url = url.format(address=urlsplit(postgres.url).netloc.rpartition("@")[2])
    for arguments in [
        ("inbox", "--db", url),
        ("deploy", "order.json", "--db", url),
        ("list", url),
        ("list", f"--database={url}"),
        ("list", "--app", url),
    ]:
        result = towpath(*arguments)
        assert result.status == 1 and "hunter2" not in result.out + result.err


def test_show_describes_event_subprocess_subscriptions_and_runs(towpath, start_instance):
    definition = build_sequence("case", step=build_task())
    add_event_subprocess(definition, "note", "MESSAGE")
    add_event_subprocess(definition, "abort", "MESSAGE", interrupting=True)
    Path("case.json").write_text(json.dumps(definition))
    start_instance("case.json")
    towpath("send", "note", "--instance", "i")
    output = towpath("show", "i").out
    assert re.search(r"on_note +started non-interrupting event subprocess note\n.* received message note\n", output)
    assert re.search(r"on_abort +message abort, starts interrupting event subprocess abort\n", output)
    assert "branched to" not in output
