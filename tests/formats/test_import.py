"""How the elements of BPMN files from other tools are imported."""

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
from towpath.formats.bpmn.importer import import_bpmn
from towpath.testing import Simulation

MESSAGE = (
    f"<message id='m' name='paid'>{build_extensions('''<z:subscription correlationKey='=order.id'/>''')}</message>"
)


def import_node(element, declarations=""):
    return tp.definition_to_dict(
        tp.load_definition(import_bpmn(build_single_element_document(element, declarations)).only())
    )["nodes"]["x"]


def get_import_errors(data, **options):
    with pytest.raises(tp.InvalidDefinition) as raised:
        import_bpmn(data, **options)
    return raised.value.errors


def deploy_and_start(simulation, data, context=None):
    for draft in import_bpmn(data).definitions:
        simulation.deploy(draft)
    return simulation.start("p", context)


@pytest.fixture
def simulation():
    with Simulation() as simulation:
        yield simulation


@pytest.mark.parametrize(
    ("element", "task_type", "inputs"),
    [
        ("<serviceTask id='x' c:type='external' c:topic='bill' c:asyncBefore='true'/>", "bill", None),
        ("<sendTask id='x' c:class='a.Mail'/>", "a.Mail", None),
        ("<serviceTask id='x' c:delegateExpression='${ship}'/>", "ship", None),
        ("<serviceTask id='x' c:expression='#{a.b(c)}'/>", "a.b", {"bpmn_expression": "#{a.b(c)}"}),
        ("<scriptTask id='x'><script>a = 1</script></scriptTask>", "x", {"bpmn_script": "a = 1"}),
        ("<businessRuleTask id='x' c:decisionRef='risk'/>", "x", {"bpmn_decisionRef": "risk"}),
        ("<task id='x'/>", "x", None),
        ("<intermediateThrowEvent id='x'><messageEventDefinition c:class='T'/></intermediateThrowEvent>", "T", None),
        (
            "<serviceTask id='x'>" + build_extensions("<c:field name='to' stringValue='a'/>") + "</serviceTask>",
            "x",
            {"field_to": "a"},
        ),
        (
            "<serviceTask id='x'>"
            + build_extensions(
                "<z:taskDefinition type='t'/><z:taskHeaders><z:header key='k' value='=v'/></z:taskHeaders>"
            )
            + "</serviceTask>",
            "t",
            {"header_k": "=v"},
        ),
    ],
)
def test_task_gets_its_type_and_handler_inputs(element, task_type, inputs):
    result = import_node(element)
    assert (result["config"]["taskType"], result.get("mapping", {}).get("inputs")) == (task_type, inputs)


@pytest.mark.parametrize(
    "mapping",
    [
        "<z:ioMapping><z:input source='v' target='a.b'/></z:ioMapping>",
        "<c:inputOutput><c:inputParameter name='a'><c:map><c:entry key='b'>v</c:entry></c:map></c:inputParameter>"
        "</c:inputOutput>",
    ],
)
def test_object_input_is_flattened_for_a_task_and_rejected_elsewhere(mapping):
    assert import_node(f"<serviceTask id='x'>{build_extensions(mapping)}</serviceTask>")["mapping"] == {
        "inputs": {"a_b": "v"}
    }
    assert (
        "builds the object 'a'"
        in get_import_errors(build_single_element_document(f"<userTask id='x'>{build_extensions(mapping)}</userTask>"))[
            0
        ].message
    )


def test_user_task_gets_its_assignee_and_candidate_groups():
    result = import_node(
        "<userTask id='x' c:assignee='a' c:candidateGroups='g, h' c:candidateUsers='u' c:formKey='f'/>"
    )
    assert result["config"] == {"assignee": "a", "candidateGroups": ["g", "h", "user:u"]}
    assert result["metadata"] == {"imported": {"formKey": "f"}}


def test_a_computed_group_rejects_other_users(simulation):
    deploy_and_start(
        simulation, build_single_element_document("<userTask id='x' c:candidateGroups='g,${team}'/>"), {"team": "t"}
    )
    assert simulation.act("x", "complete", actor="a", groups=["other"]).rejected
    assert simulation.act("x", "complete", actor="a", groups=["t"]).state == "SUCCEEDED"


@pytest.mark.parametrize("condition", ["${n > 1 && !late}", "=n > 1 and not(late)"])
def test_conditions_and_the_default_flow(simulation, condition):
    body = "<exclusiveGateway id='g' default='g-b'/><userTask id='a'/><userTask id='b'/>"
    data = build_document(build_process(body + build_flow("g", "b") + build_flow("g", "a", condition), "s g"))
    assert deploy_and_start(simulation, data, {"n": 2, "late": False}).waiting == ["a"]
    assert simulation.start("p", {"n": 1, "late": False}).waiting == ["b"]


def test_links_manual_tasks_and_plain_events_pass_and_split(simulation):
    body = """<manualTask id='m'/><intermediateThrowEvent id='n'/><userTask id='a'/><userTask id='b'/>
        <intermediateThrowEvent id='go'><linkEventDefinition name='L'/></intermediateThrowEvent>
        <intermediateCatchEvent id='come'><linkEventDefinition name='L'/></intermediateCatchEvent>"""
    assert deploy_and_start(simulation, build_document(build_process(body, "s m go", "come n a", "n b"))).waiting == [
        "a",
        "b",
    ]


def test_a_message_is_matched_by_its_key_and_only_outputs_are_kept(simulation):
    mapping = build_extensions("<z:ioMapping><z:output source='=sum' target='paid'/></z:ioMapping>")
    deploy_and_start(
        simulation,
        build_single_element_document(f"<receiveTask id='x' messageRef='m'>{mapping}</receiveTask>", MESSAGE),
        {"order": {"id": 7}},
    )
    assert simulation.message("paid", key=8).waiting == ["x"]
    assert simulation.message("paid", key=7, payload={"sum": 3}).context == {"order": {"id": 7}, "paid": 3}


def test_a_boundary_event_interrupts_unless_cancel_activity_is_false(simulation):
    build_timer_event = "<timerEventDefinition><timeDuration> PT1H </timeDuration></timerEventDefinition>"
    for flag, waiting in (("", ["late"]), ("cancelActivity='false'", ["b", "late", "x"])):
        body = "<userTask id='x'/><userTask id='late'/>"
        body += f"<boundaryEvent id='b' attachedToRef='x' {flag}>{build_timer_event}</boundaryEvent>"
        deploy_and_start(simulation, build_document(build_process(body, "s x e", "b late")))
        assert simulation.advance("PT1H").waiting == waiting


def test_an_error_leaves_an_embedded_subprocess(simulation):
    body = f"""<subProcess id='x'><startEvent id='i'/>{build_flows("i o")}
        <endEvent id='o'><errorEventDefinition errorRef='r'/></endEvent></subProcess>
        <boundaryEvent id='b' attachedToRef='x'><errorEventDefinition c:errorCodeVariable='why'/></boundaryEvent>"""
    observation = deploy_and_start(
        simulation, build_document(build_process(body, "s x e", "b e"), declarations="<error id='r' errorCode='NO'/>")
    )
    assert (observation.state, observation.context) == ("SUCCEEDED", {"why": "NO"})


@pytest.mark.parametrize(
    ("attribute", "extensions", "child", "parent"),
    [
        ("calledElement='child'", "", {}, {}),
        ("calledElement='child'", "<c:in variables='all'/><c:out variables='all'/>", {"a": 1, "b": 2}, {"r": 3}),
        (
            "calledElement='child'",
            "<c:in source='a' target='b'/><c:in source='b' target='a'/><c:in source='no' target='no'/>"
            "<c:out source='r' target='got'/>",
            {"a": 2, "b": 1, "no": None},
            {"got": 3},
        ),
        ("", "<z:calledElement processId='child' propagateAllChildVariables='false'/>", {"a": 1, "b": 2}, {}),
        ("", "<z:calledElement processId='child' propagateAllParentVariables='false'/>", {}, {"r": 3}),
    ],
)
async def test_call_activity_passes_the_declared_variables(attribute, extensions, child, parent):
    call = build_process(f"<callActivity id='x' {attribute}>{build_extensions(extensions)}</callActivity>", "s x e")
    drafts = import_bpmn(
        build_document(build_process("<startEvent id='i'/><task id='t'/>", "i t", id="child"), call)
    ).definitions
    assert [draft.id for draft in drafts] == ["p", "child"]
    async with Simulation() as simulation:
        for draft in drafts:
            await simulation.deploy(draft)
        await simulation.start("p", {"a": 1, "b": 2})
        assert (await simulation.driver.read_tree((await simulation.instance()).id))[1].context == child
        assert (await simulation.complete("child/t", {"r": 3})).context == {"a": 1, "b": 2} | parent


@pytest.mark.parametrize(
    ("loop", "mapping", "last"),
    [
        (
            "c:collection='items' c:elementVariable='item'>",
            "<c:inputOutput><c:outputParameter name='last'>${item}${loopCounter}</c:outputParameter></c:inputOutput>",
            "b1",
        ),
        (
            ">" + build_extensions("<z:loopCharacteristics inputCollection='=items' inputElement='item'/>"),
            "<z:ioMapping><z:output source='=[item, loopCounter]' target='last'/></z:ioMapping>",
            ["b", 2],
        ),
    ],
)
def test_iterations_use_the_loop_counter_of_the_source_engine(simulation, loop, mapping, last):
    loop = f"<multiInstanceLoopCharacteristics isSequential='true' {loop}</multiInstanceLoopCharacteristics>"
    deploy_and_start(
        simulation,
        build_single_element_document(f"<serviceTask id='x'>{build_extensions(mapping)}{loop}</serviceTask>"),
        {"items": ["a", "b"]},
    )
    simulation.complete("x")
    assert simulation.complete("x").context == {"items": ["a", "b"], "last": last}


def build_timer_event(cycle):
    inside = f"<timerEventDefinition><timeCycle>{cycle}</timeCycle></timerEventDefinition>"
    return f"<intermediateCatchEvent id='x'>{inside}</intermediateCatchEvent>"


def test_zero_seconds_field_is_removed_from_cron_expression():
    assert import_node(build_timer_event("0 30 9 ? * MON-FRI"))["config"] == {"timerCycle": "30 9 * * MON-FRI"}


@pytest.mark.parametrize(
    ("element", "expected_message"),
    [
        ("<task id='x' other:skip='true'/>", "{urn:other}skip"),
        ("<task id='x'>" + build_extensions("<other:thing/>") + "</task>", "{urn:other}thing"),
        (
            "<task id='x'><c:inputOutput><c:inputParameter name='a'><c:map/></c:inputParameter></c:inputOutput></task>",
            "empty or nested map",
        ),
        ("<task id='x' startQuantity='2'/>", "startQuantity"),
        ("<task id='x'><standardLoopCharacteristics/></task>", "Draw the loop"),
        ("<task id='x'><multiInstanceLoopCharacteristics/></task>", "collection"),
        ("<task id='x'><dataInputAssociation><assignment/></dataInputAssociation></task>", "computes values"),
        ("<userTask id='x' c:assignee='${people.find()}'/>", "find()"),
        ("<userTask id='x' c:topic='t'/>", "camunda:topic"),
        ("<callActivity id='x' calledElement='${which}'/>", "computes its called process"),
        ("<callActivity id='x' calledElement='a' c:calledElementBinding='version'/>", "calledElementBinding"),
        ("<complexGateway id='x'/>", "inclusive gateways"),
        ("<intermediateCatchEvent id='x'/>", "what it waits for"),
        ("<intermediateCatchEvent id='x'><conditionalEventDefinition/></intermediateCatchEvent>", "Send a message"),
        ("<intermediateThrowEvent id='x'><linkEventDefinition name='L'/></intermediateThrowEvent>", "0 link events"),
        ("<task id='x'/><task id='x'/>", "no unique id"),
        (build_timer_event("0 0 9 ? * 2"), "numbered weekdays"),
    ],
)
def test_unsupported_element_is_rejected(element, expected_message):
    [error] = get_import_errors(build_single_element_document(element))
    assert (error.node_id, expected_message in error.message) == ("x", True), error.message


def test_every_unsupported_element_is_listed():
    body = (
        "<transaction id='x'/><task id='y' isForCompensation='true'/>"
        + build_flow("x", "y", "yes")
        + build_flow("y", "gone")
    )
    assert {
        error.node_id or error.edge_id for error in get_import_errors(build_document(build_process(body, "s x")))
    } == {
        "x",
        "y",
        "x-y",
        "y-gone",
    }


@pytest.mark.parametrize(
    ("element", "expected_message"),
    [
        ("<userTask id='x' c:dueDate='${d}'/>", "dueDate"),
        (
            "<serviceTask id='x'>" + build_extensions("<z:taskDefinition type='t' retries='5'/>") + "</serviceTask>",
            "retries",
        ),
        (
            "<userTask id='x'>"
            + build_extensions("<c:formData><c:formField defaultValue='1'/></c:formData>")
            + "</userTask>",
            "form",
        ),
        ("<scriptTask id='x'><script>1</script></scriptTask>", "bpmn_script"),
    ],
)
def test_ignored_setting_causes_a_warning(element, expected_message):
    [warning] = import_bpmn(build_single_element_document(element)).warnings
    assert (warning.node_id, expected_message in warning.message) == ("x", True)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"", "empty"),
        (b"<definitions/>", "not BPMN 2.0"),
        (build_document()[:-3], "not XML"),
        (build_document(), "no process"),
        (b"<!DOCTYPE definitions>" + build_single_element_document("<task id='x'/>"), "DOCTYPE"),
        (b"<!DOCTYPE d [<!ENTITY a 'b'>]>" + build_single_element_document("<task id='x' name='&a;'/>"), "DOCTYPE"),
        (build_single_element_document("<subProcess id='x'>" * 5000 + "</subProcess>" * 5000), "depth"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_document_is_rejected(data, expected_message):
    assert expected_message in get_import_errors(data)[0].message


def test_size_node_and_depth_limits_are_enforced():
    data = build_single_element_document("<task id='x'/>")
    assert "definition_bytes" in get_import_errors(data, limits=tp.Limits(definition_bytes=100))[0].message
    assert "definition_nodes" in get_import_errors(data, limits=tp.Limits(definition_nodes=2))[0].message
    lists = "<c:list>" * 245 + "</c:list>" * 245
    deep = build_extensions(f"<c:inputOutput><c:inputParameter name='a'>{lists}</c:inputParameter></c:inputOutput>")
    assert "nest" in get_import_errors(build_single_element_document(f"<task id='x'>{deep}</task>"))[0].message


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16", "ISO-8859-1", "windows-1252"])
def test_declared_encoding_is_used(encoding):
    text = (
        f"<?xml version='1.0' encoding='{encoding}'?>"
        + build_single_element_document("<task id='x' name='Größe'/>").decode()
    )
    assert import_bpmn(text.encode(encoding)).only().nodes["x"].name == "Größe"


def test_a_boundary_event_on_a_flow_is_rejected_by_its_id():
    boundary = "<boundaryEvent id='w' attachedToRef='f'><errorEventDefinition/></boundaryEvent>"
    loop = "<sequenceFlow id='f' sourceRef='x' targetRef='x'/>"
    assert "w" in [
        error.node_id for error in get_import_errors(build_single_element_document(f"<task id='x'/>{loop}{boundary}"))
    ]


def test_an_element_with_thousands_of_attributes_is_rejected_by_the_limit():
    attributes = " ".join(f"a{number}='1'" for number in range(64_000))
    [error] = get_import_errors(build_single_element_document(f"<task id='x' {attributes}/>"))
    assert "more than 1,000 attributes" in error.message


def test_an_exported_link_event_without_a_target_survives_a_round_trip():
    link = {"bpmn": {"element": "intermediateThrowEvent", "event": "link", "link": "A"}}
    nodes = {"s": {"nodeType": "START"}, "x": {"nodeType": "GATEWAY", "gatewayType": "XOR", "mode": "JOIN"}}
    nodes["x"]["metadata"] = link
    edges = [{"sourceNodeID": "s", "destinationNodeID": "x"}]
    definition = tp.load_definition({"id": "p", "rules": "bpmn", "nodes": nodes, "edges": edges})
    assert tp.load_definition(import_bpmn(tp.export_to_bpmn(definition).encode()).only()) == definition


def test_an_undeclared_error_reference_is_the_error_code_except_in_camunda_8():
    boundary = "<boundaryEvent id='b' attachedToRef='x'><errorEventDefinition errorRef='pay:LOW'/></boundaryEvent>"
    imported = import_bpmn(
        build_document(build_process("<serviceTask id='x' c:topic='pay'/>" + boundary, "s x e", "b e"))
    )
    assert imported.only().nodes["b"].config.error_code == "pay:LOW"
    assert "undeclared error 'pay:LOW'" in imported.warnings[0].message
    zeebe_task = f"<serviceTask id='x'>{build_extensions('<z:taskDefinition type="pay"/>')}</serviceTask>"
    assert (
        "does not declare"
        in get_import_errors(build_document(build_process(zeebe_task + boundary, "s x e", "b e")))[0].message
    )
