"""Event subprocesses are imported one to one, and run as BPMN specifies."""

import pytest

import towpath as tp
from tests.support.bpmn_xml import build_document, build_extensions, build_flows, build_process
from tests.support.imported_runs import get_import_error, list_task_types, run_imported
from towpath.testing import Simulation

DECLARATIONS = """<message id='m' name='note'/><signal id='g' name='stop'/>
    <error id='r' errorCode='NO'/><escalation id='l' escalationCode='LATE'/>"""
MESSAGE, SIGNAL = "<messageEventDefinition messageRef='m'/>", "<signalEventDefinition signalRef='g'/>"
ESCALATION = "<escalationEventDefinition escalationRef='l'/>"
KEY_OUTPUT = build_extensions("<z:ioMapping><z:output source='=7' target='key'/></z:ioMapping>")
TERMINATE = "<endEvent id='t'><terminateEventDefinition/></endEvent>"


def build_event_subprocess(trigger, key, tag="userTask", *, interrupts=True):
    flag = "" if interrupts else "isInterrupting='false'"
    start = f"<startEvent id='{key}0' {flag}>{trigger}</startEvent>"
    content = f"{start}<{tag} id='{key}'/>" + build_flows(f"{key}0 {key}")
    return f"<subProcess id='on_{key}' triggeredByEvent='true'>{content}</subProcess>"


def build_file(body, *paths):
    return build_document(build_process(body, *paths), declarations=DECLARATIONS)


def list_user_tasks(observation):
    return [node_id for node_id in observation.waiting if node_id in ("a", "b", "x", "y")]


@pytest.mark.parametrize(
    ("trigger", "expected_config"),
    [
        (MESSAGE, {"triggerType": "MESSAGE", "messageName": "note"}),
        (SIGNAL, {"triggerType": "SIGNAL", "signalName": "stop"}),
        (ESCALATION, {"triggerType": "ESCALATION", "escalationCode": "LATE"}),
        ("<escalationEventDefinition/>", {"triggerType": "ESCALATION", "escalationCode": "*"}),
        ("<errorEventDefinition errorRef='r'/>", {"triggerType": "ERROR", "errorCode": "NO"}),
        ("<errorEventDefinition/>", {"triggerType": "ERROR", "errorCode": "*"}),
        (
            "<timerEventDefinition><timeDuration>PT1H</timeDuration></timerEventDefinition>",
            {"triggerType": "TIMER", "timerDuration": "PT1H"},
        ),
    ],
)
def test_each_element_becomes_exactly_one_node(trigger, expected_config):
    definition = tp.load_definition(tp.import_bpmn(build_file(build_event_subprocess(trigger, "a"), "s e")).only())
    assert tp.definition_to_dict(definition)["nodes"] == {
        "s": {"nodeType": "START"},
        "e": {"nodeType": "END"},
        "on_a": {"nodeType": "SCOPE", "triggeredByEvent": True},
        "a0": {"nodeType": "START", "parentNodeID": "on_a", "config": expected_config},
        "a": {"nodeType": "STATE", "parentNodeID": "on_a"},
    }
    assert [edge.id for edge in definition.edges] == ["s-e", "a0-a"]


def test_message_payload_is_mapped_into_the_locals_of_each_run():
    inputs = build_extensions("<z:ioMapping><z:input source='=0' target='amount'/></z:ioMapping>")
    outputs = build_extensions("<z:ioMapping><z:output source='=sum' target='amount'/></z:ioMapping>")
    start = f"<startEvent id='a0' isInterrupting='false'>{outputs}{MESSAGE}</startEvent>"
    content = f"{inputs}{start}<userTask id='a'/><task id='pay'/>{build_flows('a0 a pay')}"
    body = f"<userTask id='x'/><subProcess id='on_a' triggeredByEvent='true'>{content}</subProcess>"
    with run_imported(build_file(body, "s x"), {"amount": 500}) as (simulation, _, calls):
        for amount in (10, 20):
            simulation.message("note", payload={"sum": amount})
        simulation.act("a")
        assert simulation.act("a").context == {"amount": 500}
        assert [variables for _, variables in calls] == [{"amount": 10}, {"amount": 20}]


def test_process_may_have_several_start_events():
    body = "<startEvent id='other'/><userTask id='x'/>" + build_event_subprocess(SIGNAL, "a")
    with Simulation() as simulation:
        simulation.deploy(tp.import_bpmn(build_file(body, "s x", "other x")).only())
        simulation.start("p", at="other")
        assert simulation.signal("stop").waiting == ["a"]


def test_escalation_code_has_priority_over_a_catch_all():
    body = f"<intermediateThrowEvent id='z'>{ESCALATION}</intermediateThrowEvent><userTask id='x'/>"
    body += build_event_subprocess("<escalationEventDefinition/>", "b", interrupts=False) + build_event_subprocess(
        ESCALATION, "a"
    )
    with run_imported(build_file(body, "s z x")) as (_, observation, _):
        assert observation.waiting == ["a"]


@pytest.mark.parametrize(
    "key_source",
    [
        build_extensions(
            "<z:executionListeners><z:executionListener eventType='start' type='find'/></z:executionListeners>"
        )
        + "<startEvent id='i'/>",
        f"<startEvent id='i'>{KEY_OUTPUT}</startEvent>",
    ],
    ids=["process listener", "start event output"],
)
def test_correlation_key_is_read_after_the_process_has_started(key_source):
    message = f"<message id='m' name='note'>{build_extensions('<z:subscription correlationKey="=key"/>')}</message>"
    data = build_document(
        build_process(key_source + "<userTask id='x'/>" + build_event_subprocess(MESSAGE, "a"), "i x"),
        declarations=message,
    )
    with run_imported(data, find={"key": 7}) as (simulation, observation, _):
        assert not observation.incidents
        assert simulation.message("note", key=7).waiting == ["a"]


def test_an_error_interrupts_its_subprocess_which_then_completes():
    content = "<startEvent id='i'/><task id='w'/><userTask id='x'/>" + build_flows("i x", "i w")
    content += build_event_subprocess("<errorEventDefinition c:errorCodeVariable='why'/>", "a")
    data = build_file(f"<subProcess id='sub'>{content}</subProcess><userTask id='y'/>", "s sub y")
    with run_imported(data, w=tp.TaskError("NO")) as (simulation, observation, _):
        assert (observation.waiting, observation.context) == (["a"], {"why": "NO"})
        assert simulation.act("a").waiting == ["y"]


def test_subscription_is_active_while_the_flow_or_an_event_subprocess_runs():
    with run_imported(
        build_file("<userTask id='x'/>" + build_event_subprocess(MESSAGE, "a", interrupts=False), "s x e")
    ) as (
        simulation,
        _,
        _,
    ):
        simulation.message("note")
        assert list_user_tasks(simulation.act("a")) == ["x"]
        assert list_user_tasks(simulation.message("note", payload={"n": 1})) == ["a", "x"]
        assert list_user_tasks(simulation.act("x")) == ["a"]
        assert list_user_tasks(simulation.message("note")) == ["a", "a"]
        assert list_user_tasks(simulation.act("a")) == ["a"]
        observation = simulation.act("a")
        assert (observation.state, observation.context) == ("SUCCEEDED", {"n": 1})
        simulation.start("p")
        assert simulation.act("x").state == "SUCCEEDED"


def test_interruption_and_terminate_cancel_running_event_subprocesses():
    body = (
        "<userTask id='x'/>"
        + TERMINATE
        + build_event_subprocess(MESSAGE, "a", interrupts=False)
        + build_event_subprocess(SIGNAL, "b")
    )
    with run_imported(build_file(body, "s x t")) as (simulation, _, _):
        simulation.message("note")
        assert simulation.signal("stop").waiting == ["b"]
        assert simulation.act("b").state == "SUCCEEDED"
        simulation.start("p")
        simulation.message("note")
        assert simulation.act("x").state == "SUCCEEDED"


def test_timer_cycle_repeats_and_adds_no_variables():
    cycle = "<timerEventDefinition><timeCycle>R/P2D</timeCycle></timerEventDefinition>"
    data = build_file("<userTask id='x'/>" + build_event_subprocess(cycle, "remind", "task", interrupts=False), "s x e")
    with run_imported(data, remind=dict) as (simulation, _, calls):
        simulation.advance("P5D")
        observation = simulation.act("x")
        assert (observation.state, observation.context, list_task_types(calls)) == ("SUCCEEDED", {}, ["remind"] * 2)


def test_an_escalation_end_event_starts_the_event_subprocess():
    data = build_file(
        f"<endEvent id='z'>{ESCALATION}</endEvent>" + build_event_subprocess(ESCALATION, "a", interrupts=False), "s z"
    )
    with run_imported(data) as (simulation, observation, _):
        assert list_user_tasks(observation) == ["a"]
        assert simulation.act("a").state == "SUCCEEDED"


def test_process_listeners_run_before_and_after_the_event_subprocess():
    listeners = build_extensions(
        "<c:executionListener event='start' class='first'/><c:executionListener event='end' class='last'/>"
    )
    with run_imported(
        build_file(listeners + "<userTask id='x'/>" + build_event_subprocess(SIGNAL, "w", "task"), "s x")
    ) as (
        simulation,
        _,
        calls,
    ):
        assert (simulation.signal("stop").state, list_task_types(calls)) == ("SUCCEEDED", ["first", "w", "last"])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (build_event_subprocess("", "a"), "with a trigger"),
        (build_event_subprocess(SIGNAL, "a") + build_flows("s on_a"), "with a flow"),
        (
            build_event_subprocess(SIGNAL, "a")
            + f"<boundaryEvent id='b' attachedToRef='on_a'>{MESSAGE}</boundaryEvent>",
            "a boundary event",
        ),
        (build_event_subprocess("<errorEventDefinition/>", "a", interrupts=False), "startEvent 'a0'"),
    ],
    ids=lambda value: value if "<" not in value else "",
)
def test_malformed_event_subprocess_is_rejected(body, expected_message):
    assert expected_message in get_import_error(build_file(body, "s e"))
