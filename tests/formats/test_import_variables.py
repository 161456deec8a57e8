"""Imported processes scope and propagate variables as Camunda does."""

import pytest

import towpath as tp
from tests.support.bpmn_xml import (
    build_document,
    build_extensions,
    build_flow,
    build_flows,
    build_process,
    build_single_element_document,
)
from tests.support.imported_runs import get_import_error, run_imported
from towpath.formats.bpmn.importer import import_bpmn
from towpath.testing import Simulation


def build_parameters(inputs=None, outputs=None):
    sides = {"input": inputs or {}, "output": outputs or {}}
    item = [
        f"<c:{s}Parameter name='{k}'>{v}</c:{s}Parameter>" for s, values in sides.items() for k, v in values.items()
    ]
    return f"<c:inputOutput>{''.join(item)}</c:inputOutput>"


def build_call_file(extensions):
    call = build_process(
        f"<callActivity id='x' calledElement='child'>{build_extensions(extensions)}</callActivity>", "s x e"
    )
    return build_document(call, build_process("<startEvent id='i'/><task id='t'/>", "i t", id="child"))


@pytest.mark.parametrize(
    ("extensions", "child", "parent"),
    [
        ("<c:in source='a' target='a'/><c:out variables='all'/>", {"a": 1}, {"a": 5, "r": 6}),
        ("<c:in source='a' target='a'/><c:out source='a' target='a'/>", {"a": 1}, {"a": 5}),
        (build_parameters({"n": "${a + 1}"}) + "<c:in source='n' target='n'/>", {"n": 2}, {"a": 1}),
        (
            build_parameters(None, {"z": "${got + 1}"}) + "<c:out source='r' target='got'/>",
            {},
            {"a": 1, "got": 6, "z": 7},
        ),
        (build_parameters(None, {"z": "${a}"}) + "<c:out source='r' target='got'/>", {}, {"a": 1, "got": 6, "z": 1}),
        (build_parameters(None, {"z": "${a}"}), {}, {"a": 1, "z": 1}),
        (build_parameters(None, {"b": "${b + 1}"}) + "<c:out source='a' target='b'/>", {}, {"a": 1, "b": 6}),
        ("<c:out source='a' target='r'/><c:out source='r' target='a'/>", {}, {"a": 6, "r": 5}),
    ],
)
def test_a_call_passes_variables_around_its_parameters(extensions, child, parent):
    with run_imported(build_call_file(extensions), {"a": 1}, t={"a": 5, "r": 6}) as (_, observation, calls):
        assert (calls, observation.context) == ([("t", child)], parent)


@pytest.mark.parametrize("extra_outputs", ["", "<c:out variables='all'/>"])
def test_camunda_out_of_a_variable_that_the_child_lacks_is_null(extra_outputs):
    with run_imported(build_call_file(f"<c:out source='a' target='got'/>{extra_outputs}"), {"a": 1}) as (
        _,
        observation,
        _,
    ):
        assert observation.context == {"a": 1, "got": None}


def test_zeebe_output_to_a_path_keeps_the_other_members():
    mapping = "<z:ioMapping><z:output source='=status' target='order.status'/></z:ioMapping>"
    data = build_single_element_document(f"<task id='x'>{build_extensions(mapping)}</task>")
    with run_imported(data, {"order": {"id": 7, "status": "new"}}, x={"status": "paid"}) as (_, observation, _):
        assert observation.context == {"order": {"id": 7, "status": "paid"}}


def import_multi_instance(body, condition=""):
    loop = build_extensions("<z:loopCharacteristics inputCollection='=ns' inputElement='n'/>")
    loop = f"<multiInstanceLoopCharacteristics>{loop}{condition}</multiInstanceLoopCharacteristics>"
    return import_bpmn(
        build_single_element_document(f"<subProcess id='x'>{loop}<startEvent id='i'/>{body}</subProcess>")
    ).only()


@pytest.mark.parametrize(
    "condition",
    [
        "numberOfCompletedInstances > numberOfActiveInstances",
        "numberOfCompletedInstances >= quorum",
        "numberOfCompletedInstances / numberOfInstances >= 0.5",
    ],
)
def test_zeebe_completion_condition_reads_the_counters_as_numbers(condition):
    until = f"<completionCondition>={condition}</completionCondition>"
    with Simulation() as simulation:
        simulation.deploy(import_multi_instance(f"<task id='t'/>{build_flows('i t')}", until))
        simulation.start("p", {"ns": [1, 2, 3, 4, 5], "quorum": 3})
        assert [simulation.complete("t").state for _ in range(3)] == ["WAITING", "WAITING", "SUCCEEDED"]


def test_imported_iterations_share_their_results_after_a_round_trip(tmp_path):
    mapping = build_extensions("<z:ioMapping><z:output source='=r' target='read'/></z:ioMapping>")
    draft = import_multi_instance(f"<task id='t'/><task id='u'>{mapping}</task>{build_flows('i t u')}")
    (tmp_path / "p.yaml").write_text(tp.definition_to_yaml(import_bpmn(tp.export_to_bpmn(draft).encode()).only()))
    with Simulation() as simulation:
        simulation.deploy(tmp_path / "p.yaml")
        simulation.start("p", {"ns": [1, 2]})
        simulation.complete("t", {"r": "first"})
        simulation.complete("t", {"r": "second"})
        assert simulation.complete("u").context["read"] == "second"


def test_injected_field_does_not_shadow_a_variable():
    data = build_single_element_document(
        f"""<serviceTask id='x'>{build_extensions("<c:field name='to' stringValue='desk'/>")}</serviceTask>"""
    )
    with run_imported(data, {"to": "a"}, x={"to": "b"}) as (_, observation, calls):
        assert (calls[0][1], observation.context) == ({"to": "a", "field_to": "desk"}, {"to": "b"})


@pytest.mark.parametrize(
    ("mapping", "expected_context"),
    [
        (build_parameters({"a": "${a + 1}"}, {"z": "${a}"}), {"a": 1, "r": 6, "z": 5}),
        ("<z:ioMapping><z:input source='=a + 1' target='a'/></z:ioMapping>", {"a": 1, "r": 6}),
        (
            "<z:ioMapping><z:input source='=a + 1' target='a'/><z:output source='=a' target='z'/></z:ioMapping>",
            {"a": 1, "z": 5},
        ),
    ],
)
def test_inputs_are_local(mapping, expected_context):
    data = build_single_element_document(f"<serviceTask id='x'>{build_extensions(mapping)}</serviceTask>")
    with run_imported(data, {"a": 1}, x={"a": 5, "r": 6}) as (_, observation, calls):
        assert (calls[0][1], observation.context) == ({"a": 2}, expected_context)


SCRIPT = "<c:script scriptFormat='groovy'>a + 1</c:script>"


def test_a_script_in_a_mapping_is_a_task():
    mapping = build_parameters({"a": SCRIPT}, {"y": SCRIPT, "z": "${y}"})
    results = dict.fromkeys(("x.input1", "x.output1"), lambda variables: variables["a"] + 1)
    with run_imported(
        build_single_element_document(f"<task id='x'>{build_extensions(mapping)}</task>"), {"a": 1}, **results
    ) as (
        _,
        observation,
        calls,
    ):
        assert (calls[0][1]["bpmn_script"], calls[1]) == ("a + 1", ("x", {"a": 2}))
        assert observation.context == {"a": 1, "y": 3, "z": 3}


@pytest.mark.parametrize(
    ("mapping", "expected_message"),
    [
        (build_parameters({"a": SCRIPT, "b": "${a}"}), "from a script's"),
        (build_parameters(None, {"a": "1", "b": SCRIPT}), "Put it first"),
        (build_parameters({"a": "1"}, {"a": SCRIPT}), "a unique name"),
    ],
    ids=["input", "order", "name"],
)
def test_a_script_that_would_run_out_of_order_is_rejected(mapping, expected_message):
    assert expected_message in get_import_error(
        build_single_element_document(f"<task id='x'>{build_extensions(mapping)}</task>")
    )


def test_zeebe_collects_the_output_of_each_iteration_of_a_subprocess():
    loop = "<z:loopCharacteristics inputCollection='=ns' inputElement='n' outputCollection='rs' outputElement='=r'/>"
    inside = f"<multiInstanceLoopCharacteristics>{build_extensions(loop)}</multiInstanceLoopCharacteristics>"
    data = build_single_element_document(
        f"<subProcess id='x'>{inside}<startEvent id='i'/><task id='t'/>{build_flows('i t')}</subProcess>"
    )
    with run_imported(data, {"ns": [1, 2]}, t=lambda v: {"r": v["n"] * 10 + v["loopCounter"]}) as (_, observation, _):
        assert observation.context == {"ns": [1, 2], "rs": [11, 22]}


@pytest.mark.parametrize("condition", ["${ok}", "${!ok}", "${n == 1}", "=ok", "=not(ok)", "=n > 1"])
def test_a_missing_variable_does_not_take_the_default_flow(condition):
    body = "<exclusiveGateway id='g' default='g-e'/><userTask id='a'/>" + build_flow("g", "a", condition)
    with run_imported(build_document(build_process(body, "s g e"))) as (_, observation, _):
        assert observation.incidents and observation.state == "WAITING"


@pytest.mark.parametrize(("code", "waiting"), [("NO", ["known"]), ("OTHER", ["unknown"])])
def test_an_error_code_wins_over_a_catch_all(code, waiting):
    body = """<task id='x'/><userTask id='known'/><userTask id='unknown'/>
        <boundaryEvent id='b' attachedToRef='x'><errorEventDefinition/></boundaryEvent>
        <boundaryEvent id='c' attachedToRef='x'><errorEventDefinition errorRef='r'/></boundaryEvent>"""
    data = build_document(
        build_process(body, "s x", "b unknown", "c known"), declarations="<error id='r' errorCode='NO'/>"
    )
    with run_imported(data, x=tp.TaskError(code)) as (_, observation, _):
        assert observation.waiting == waiting


def build_timer_file(duration, mapping=""):
    timer = f"<timerEventDefinition><timeDuration>{duration}</timeDuration></timerEventDefinition>"
    boundary = f"<boundaryEvent id='b' attachedToRef='x'>{timer}</boundaryEvent>"
    return build_single_element_document(f"<userTask id='x'>{build_extensions(mapping)}</userTask>{boundary}")


@pytest.mark.parametrize("duration", ["PT${hours}H", "=wait"])
def test_a_timer_is_computed(duration):
    with run_imported(build_timer_file(duration), {"hours": 2, "wait": "PT2H"}) as (simulation, _, _):
        assert [simulation.advance("PT1H").state for _ in range(2)] == ["WAITING", "SUCCEEDED"]


def test_a_timer_cannot_read_the_input_of_its_activity():
    assert "an input of its activity" in get_import_error(
        build_timer_file("${wait}", build_parameters({"wait": "PT1H"}))
    )


async def test_deploying_logs_the_warnings(tmp_path, sqlite_url, caplog):
    (path := tmp_path / "a.bpmn").write_bytes(build_single_element_document("<userTask id='x' c:dueDate='${d}'/>"))
    async with tp.App(sqlite_url) as app:
        await app.deploy(path)
    [record] = [item for item in caplog.records if item.name == "towpath"]
    assert (record.levelname, "a.bpmn: userTask 'x'" in record.message) == ("WARNING", True)


def import_start_event(kind, source="=order.id"):
    """Return a draft that is started by the message or signal `placed`, with an output mapping to `id`."""
    mapping = build_extensions(f"<z:ioMapping><z:output source='{source}' target='id'/></z:ioMapping>")
    body = f"<startEvent id='i'>{mapping}<{kind}EventDefinition {kind}Ref='d'/></startEvent><userTask id='x'/>"
    drafts = import_bpmn(build_document(build_process(body, "i x"), declarations=f"<{kind} id='d' name='placed'/>"))
    assert drafts.warnings == []
    assert import_bpmn(tp.export_to_bpmn(drafts.only()).encode()).only() == drafts.only()
    return drafts.only()


async def start_by_event(app, kind, payload):
    await (app.send("placed", payload=payload) if kind == "message" else app.signal("placed", payload))
    await app.session().run_due_work()
    [summary] = (await app.instances()).items
    return app.run(summary.id)


@pytest.mark.parametrize("kind", ["message", "signal"])
async def test_zeebe_start_event_with_outputs_drops_the_rest_of_the_payload(db_url, kind):
    async with tp.App(db_url) as app:
        await app.deploy(import_start_event(kind))
        run = await start_by_event(app, kind, {"order": {"id": 7}, "secret": "s"})
        assert (await run.instance()).context == {"id": 7}


@pytest.mark.parametrize("kind", ["message", "signal"])
async def test_failed_start_event_output_is_an_incident_that_keeps_the_payload(sqlite_url, kind):
    async with tp.App(sqlite_url) as app:
        await app.deploy(import_start_event(kind, "=amount * rate"))
        run = await start_by_event(app, kind, {"amount": 7})
        assert [incident.node_id for incident in (await run.instance()).incidents] == ["i"]
    async with tp.App(sqlite_url) as app:
        await app.run(run.id).retry(context={"rate": 2})
        assert (await app.run(run.id).instance()).context == {"rate": 2, "id": 14}


def test_manual_start_at_a_start_event_with_outputs_keeps_the_context():
    with Simulation() as simulation:
        simulation.deploy(import_start_event("message"))
        assert simulation.start("p", {"order": {"id": 7}}).context == {"order": {"id": 7}, "id": 7}


def test_top_level_start_with_a_mapping_and_effects_is_invalid():
    definition = tp.definition_to_dict(import_start_event("message"))
    definition["nodes"]["i"]["effects"] = [{"set": {"n": 1}}]
    [error] = tp.validate_workflow_definition(definition).errors
    assert (error.node_id, "both a mapping and effects" in error.message) == ("i", True)
