"""Listeners run as tasks in the same order as in Camunda, or are rejected."""

import pytest

import towpath as tp
from tests.support.bpmn_xml import (
    build_document,
    build_extensions,
    build_flow,
    build_process,
    build_single_element_document,
)
from tests.support.imported_runs import get_import_error, list_task_types, run_imported
from towpath.formats.bpmn.importer import import_bpmn

ZEEBE = "<z:executionListeners><z:executionListener eventType='end' type='check'/></z:executionListeners>"


def build_listener(event, name="L"):
    return f"<c:executionListener event='{event}' class='{name}'/>"


def build_element(tag, key, *extensions, inside="", attributes=""):
    return f"<{tag} id='{key}' {attributes}>{build_extensions(''.join(extensions))}{inside}</{tag}>"


def test_listeners_run_in_camunda_order():
    task_listeners = "<c:taskListener event='complete' class='done'/><c:taskListener event='create' class='made'/>"
    body = build_extensions(build_listener("end", "p2") + build_listener("start", "p1"))
    body += build_element("startEvent", "a", build_listener("end", "a2"), build_listener("start", "a1"))
    body += build_element(
        "userTask",
        "x",
        build_listener("end", "x3"),
        task_listeners,
        build_listener("start", "x1"),
        build_listener("start", "x2"),
        build_listener("end", "x4"),
    )
    body += build_element(
        "sequenceFlow",
        "f",
        build_listener("take", "f1"),
        build_listener("take", "f2"),
        attributes="sourceRef='x' targetRef='z'",
    )
    body += build_element("endEvent", "z", build_listener("end", "z2"), build_listener("start", "z1"))
    with run_imported(build_document(build_process(body, "a x")), x1={"n": 1}) as (simulation, observation, calls):
        assert (observation.waiting, list_task_types(calls)) == (["x"], ["p1", "a1", "a2", "x1", "x2", "made"])
        assert calls[4][1] == {"n": 1, "bpmn_event": "start", "bpmn_element": "x"}
        observation = simulation.act("x")
        assert list_task_types(calls)[6:] == ["done", "x3", "x4", "f1", "f2", "z1", "z2", "p2"]
        assert (observation.state, observation.context) == ("SUCCEEDED", {"n": 1})


def test_a_gateway_chooses_after_its_start_listener_and_before_its_end_listener():
    body = build_element(
        "exclusiveGateway", "g", build_listener("start", "yes"), build_listener("end", "no"), attributes="default='g-b'"
    )
    body += "<userTask id='a'/><userTask id='b'/>" + build_flow("g", "a", "${ok}") + build_flow("g", "b")
    with run_imported(build_document(build_process(body, "s g")), yes={"ok": True}, no={"ok": False}) as (
        _,
        observation,
        calls,
    ):
        assert (observation.waiting, list_task_types(calls)) == (["a"], ["yes", "no"])


def test_a_zeebe_end_listener_runs_after_the_outputs_and_before_the_choice():
    outputs = "<z:ioMapping><z:output source='=r' target='kept'/></z:ioMapping>"
    body = build_element("serviceTask", "x", ZEEBE, outputs) + "<userTask id='a'/>" + build_flow("x", "a", "=ok")
    with run_imported(
        build_document(build_process(body, "s x")), x={"r": 1}, check=lambda v: {"ok": v["kept"] == 1}
    ) as (
        _,
        observation,
        _,
    ):
        assert (observation.waiting, observation.context) == (["a"], {"kept": 1, "ok": True})


def test_a_process_listener_runs_once_after_a_terminate():
    body = (
        build_extensions(build_listener("end"))
        + "<userTask id='a'/><endEvent id='t'><terminateEventDefinition/></endEvent>"
    )
    with run_imported(build_document(build_process(body, "s a", "s t"))) as (_, observation, calls):
        assert (observation.state, list_task_types(calls)) == ("SUCCEEDED", ["L"])


def test_script_is_passed_as_input_and_generated_id_is_unique():
    script = "<c:executionListener event='start'><c:script scriptFormat='js'>go()</c:script></c:executionListener>"
    result = import_bpmn(
        build_document(build_process(build_element("userTask", "x", script) + "<userTask id='x.listener1'/>", "s x"))
    )
    inputs = result.only().nodes["x.listener1_"].mapping.inputs
    assert (inputs["bpmn_script"], inputs["bpmn_scriptFormat"]) == ("go()", "js")
    assert "bpmn_script" in result.warnings[0].message


def build_parameter(side, name="a", value="1"):
    return f"<c:inputOutput><c:{side}Parameter name='{name}'>{value}</c:{side}Parameter></c:inputOutput>"


def build_boundary_event(definition):
    return f"<boundaryEvent id='b' attachedToRef='x'>{definition}</boundaryEvent>"


TIMER = "<timerEventDefinition><timeDuration>PT1H</timeDuration></timerEventDefinition>"
LOOP = "<multiInstanceLoopCharacteristics c:collection='all' c:elementVariable='one'/>"


def test_listeners_run_in_each_iteration_and_between_the_mappings():
    mappings = build_parameter("input", "a", "${one}"), build_parameter("output", "z", "${a}")
    data = build_single_element_document(
        build_element(
            "task", "x", build_listener("start", "first"), build_listener("end", "last"), *mappings, inside=LOOP
        )
    )
    results = {"first": lambda v: {"a": v["a"] + 1}, "last": lambda v: {"a": v["a"] * 10}}
    with run_imported(data, {"all": [1, 1]}, **results) as (_, observation, calls):
        assert sorted((name, variables["a"]) for name, variables in calls) == sorted(
            [("first", 1), ("x", 2), ("last", 2)] * 2
        )
        assert observation.context == {"all": [1, 1], "z": 20}


def test_a_boundary_event_catches_the_error_of_a_listener():
    body = (
        build_element("task", "x", build_listener("start"))
        + build_boundary_event("<errorEventDefinition/>")
        + "<userTask id='a'/>"
    )
    with run_imported(build_document(build_process(body, "s x e", "b a")), L=tp.TaskError("NO")) as (
        _,
        observation,
        calls,
    ):
        assert (observation.waiting, list_task_types(calls)) == (["a"], ["L"])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (build_element("userTask", "x", "<c:taskListener event='assignment' class='L'/>"), "not a supported event"),
        (build_element("task", "x", "<c:taskListener event='create' class='L'/>"), "not a supported event"),
        (build_element("task", "x", ZEEBE, inside=LOOP), "multi-instance"),
        (
            build_element("task", "x", ZEEBE, "<z:ioMapping><z:input source='1' target='a'/></z:ioMapping>"),
            "its inputs",
        ),
        (
            build_element(
                "intermediateCatchEvent", "x", build_listener("end"), build_parameter("output"), inside=TIMER
            ),
            "too early",
        ),
        (build_element("task", "x", build_listener("end")) + build_boundary_event(TIMER), "can be interrupted"),
        (
            build_element("task", "x", build_listener("end"))
            + "<endEvent id='t'><terminateEventDefinition/></endEvent>",
            "interrupted",
        ),
        (build_element("task", "x", build_listener("end")) + build_flow("x", "x", "${again}"), "chosen before"),
        (
            build_element("parallelGateway", "x", build_listener("start")) + "<task id='a'/>" + build_flow("a", "x"),
            "joins flows",
        ),
        (
            "<eventBasedGateway id='x'/>"
            + build_element("intermediateCatchEvent", "a", build_listener("start"), inside=TIMER)
            + build_flow("x", "a"),
            "event-based",
        ),
        (
            build_extensions(build_listener("end")) + "<endEvent id='x'><errorEventDefinition/></endEvent>",
            "miss an error",
        ),
    ],
    ids=lambda value: value if "<" not in value else "",
)
def test_a_listener_that_a_task_cannot_emulate_is_rejected(body, expected_message):
    assert expected_message in get_import_error(build_single_element_document(body))


def build_start_listeners(*task_types):
    listeners = "".join(f"<z:executionListener eventType='start' type='{name}'/>" for name in task_types)
    return f"<z:executionListeners>{listeners}</z:executionListeners>"


def test_the_results_of_zeebe_start_listeners_are_local_to_the_element():
    data = build_single_element_document(
        build_element("serviceTask", "x", build_start_listeners("first", "second", "third"))
    )
    results = {"first": {"rate": 2, "a": 1}, "second": lambda v: {"b": v["a"] + 1}, "x": {"total": 5, "a": 9}}
    with run_imported(data, {"rate": 1}, **results) as (_, observation, calls):
        assert list_task_types(calls) == ["first", "second", "third", "x"]
        assert [calls[3][1][name] for name in ("rate", "a", "b")] == [2, 1, 2]
        assert (observation.state, observation.context) == ("SUCCEEDED", {"rate": 1, "total": 5})


def test_an_output_mapping_exports_the_result_of_a_zeebe_start_listener():
    outputs = "<z:ioMapping><z:output source='=rate' target='rate'/></z:ioMapping>"
    data = build_single_element_document(
        build_element("serviceTask", "x", build_start_listeners("first", "second"), outputs)
    )
    with run_imported(data, first={"rate": 2, "secret": 1}, second={"rate": 3}) as (_, observation, _):
        assert (observation.state, observation.context) == ("SUCCEEDED", {"rate": 3})


def test_a_boundary_event_discards_the_locals_of_a_zeebe_start_listener():
    body = build_element("serviceTask", "x", build_start_listeners("first")) + build_boundary_event(
        "<errorEventDefinition/>"
    )
    data = build_document(build_process(body + "<userTask id='a'/>", "s x e", "b a"))
    with run_imported(data, first={"rate": 2}, x=tp.TaskError("NO")) as (_, observation, _):
        assert (observation.waiting, observation.context) == (["a"], {})


def test_the_result_of_a_zeebe_start_listener_on_an_end_event_is_discarded():
    data = build_document(build_process(build_element("endEvent", "x", build_start_listeners("first")), "s x"))
    with run_imported(data, first={"rate": 2}) as (_, observation, calls):
        assert (observation.state, observation.context, list_task_types(calls)) == ("SUCCEEDED", {}, ["first"])


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (
            build_element("exclusiveGateway", "x", build_start_listeners("L")) + build_flow("x", "e", "=ok"),
            "cannot be local",
        ),
        (
            build_element("task", "x", build_start_listeners("L"))
            + build_boundary_event(TIMER.replace("PT1H", "=delay")),
            "not see",
        ),
    ],
)
def test_a_zeebe_start_listener_is_rejected_where_its_result_cannot_be_local(body, expected_message):
    with pytest.raises(tp.InvalidDefinition, match=expected_message):
        import_bpmn(build_document(build_process(body + "<endEvent id='e'/>", "s x")))
