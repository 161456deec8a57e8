"""A BPMN file, through the importer and the validator."""

import copy
import itertools

from lxml import etree

import towpath as tp
from tests.fuzz.invariants import check_draft
from tests.fuzz.mutations import NUMBERS, TEXTS, mutate_words
from tests.fuzz.targets.json_definitions import generate_definitions
from tests.support.bpmn_xml import (
    build_document,
    build_extensions,
    build_flow,
    build_process,
    build_single_element_document,
)
from towpath.formats.bpmn.importer import import_bpmn

VALUES = [*TEXTS, *map(str, NUMBERS), "false", "=a.b", "=a > 1", "${a}", "${a > 1}", "PT1H", "R3/P1D", "{}", "[1]"]
SUBSCRIPTION = build_extensions("<z:subscription correlationKey='=order.id'/>")
DECLARATIONS = f"""<message id='m' name='paid'>{SUBSCRIPTION}</message>
    <signal id='g' name='go'/><error id='r' errorCode='LATE'/><escalation id='l' escalationCode='UP'/>"""
EVENTS = [
    "<messageEventDefinition messageRef='m'/>",
    "<signalEventDefinition signalRef='g'/>",
    "<errorEventDefinition errorRef='r' c:errorCodeVariable='code'/>",
    "<escalationEventDefinition escalationRef='l'/>",
    "<timerEventDefinition><timeDuration>${wait}</timeDuration></timerEventDefinition>",
    "<timerEventDefinition><timeCycle>R3/PT1H</timeCycle></timerEventDefinition>",
    "<conditionalEventDefinition><condition>=a</condition></conditionalEventDefinition>",
]
EXTENSIONS = [
    "<z:taskDefinition type='t' retries='3'/><z:taskHeaders><z:header key='k' value='v'/></z:taskHeaders>",
    "<z:ioMapping><z:input source='=a.b' target='c'/><z:output source='=c + 1' target='d'/></z:ioMapping>",
    "<c:field name='to' stringValue='a'/><c:failedJobRetryTimeCycle>R3/PT1M</c:failedJobRetryTimeCycle>",
    """<c:inputOutput><c:inputParameter name='a'><c:list><c:value>${b}</c:value></c:list></c:inputParameter>
    <c:outputParameter name='c'>${a}</c:outputParameter></c:inputOutput>""",
]
LOOPS = [
    """<multiInstanceLoopCharacteristics isSequential='true' c:collection='items' c:elementVariable='item'>
    <completionCondition>${nrOfCompletedInstances > 1}</completionCondition></multiInstanceLoopCharacteristics>""",
    "<multiInstanceLoopCharacteristics><loopCardinality>3</loopCardinality></multiInstanceLoopCharacteristics>",
    "<multiInstanceLoopCharacteristics>"
    + build_extensions(
        "<z:loopCharacteristics inputCollection='=a' inputElement='b' outputCollection='c' outputElement='=b'/>"
    )
    + "</multiInstanceLoopCharacteristics>",
]
ELEMENTS = [
    "<scriptTask id='x' scriptFormat='js' c:resultVariable='r'><script>a = 1</script></scriptTask>",
    "<userTask id='x' c:assignee='${owner}' c:candidateGroups='a,b' c:formKey='f' c:dueDate='P1D'/>",
    "<receiveTask id='x' messageRef='m'/>",
    "<callActivity id='x' calledElement='q'>"
    + build_extensions(
        "<c:in source='a' target='b'/><c:in variables='all'/><c:out sourceExpression='${b}' target='c'/>"
    )
    + "</callActivity>",
    "<callActivity id='x'>" + build_extensions("<z:calledElement processId='q'/>") + "</callActivity>",
    "<subProcess id='x'><startEvent id='i'/><endEvent id='o'/>" + build_flow("i", "o") + "</subProcess>",
    "<exclusiveGateway id='x'/><endEvent id='o'/>" + build_flow("x", "o", "=a"),
    *(f"<serviceTask id='x' c:topic='t'>{build_extensions(each)}</serviceTask>" for each in EXTENSIONS),
    *(f"<task id='x'>{each}</task>" for each in LOOPS),
    *(f"<intermediateCatchEvent id='x'>{each}</intermediateCatchEvent>" for each in EVENTS),
    *(
        f"<task id='x'/><boundaryEvent id='b' attachedToRef='x'>{each}</boundaryEvent><task id='o'/>"
        + build_flow("b", "o")
        for each in EVENTS
    ),
]


def generate_seeds():
    yield from (build_single_element_document(element, DECLARATIONS) for element in ELEMENTS)
    yield build_document(*(build_process("", "s e", id=key) for key in "pq"))
    for definition in itertools.islice(generate_definitions(), 80):
        if valid := tp.validate_workflow_definition(definition).result:
            exported = tp.export_to_bpmn(valid, is_executable=True).encode()
            yield from (exported, _strip_towpath_extensions(exported))


def _strip_towpath_extensions(exported):
    root = etree.fromstring(exported)
    towpath_names = f"{{{root.nsmap['towpath']}}}*"
    etree.strip_elements(root, towpath_names)
    etree.strip_attributes(root, towpath_names)
    return etree.tostring(root)


def mutate(rng, data, donor):
    try:
        root, other = etree.fromstring(data), etree.fromstring(donor)
    except etree.XMLSyntaxError as error:
        raise ValueError(error) from None
    elements = list(root.iter("*"))
    element, source = rng.choice(elements), rng.choice([*elements, *other.iter("*")])
    name = rng.choice([*element.attrib, *source.attrib] or ["id"])
    match rng.randrange(9):
        case 0 if element is not root:
            element.getparent().remove(element)
        case 1:
            element.append(copy.deepcopy(source))
        case 2 if element is not root:
            element.addnext(copy.deepcopy(source))
        case 3:
            element.tag = source.tag
        case 4:
            element.attrib.pop(name, None)
        case 5:
            element.set(name, rng.choice(VALUES))
        case 6:
            element = rng.choice([each for each in elements if (each.text or "").strip()] or elements)
            element.text = mutate_words(rng, element.text or "", source.text or "", VALUES)
        case _:
            element.set(name, source.get(name) or rng.choice(elements).get("id", ""))
    return etree.tostring(root)


def check_input(data):
    try:
        drafts = import_bpmn(data)
    except tp.InvalidDefinition:
        return False
    for draft in drafts.definitions:
        check_draft(draft)
    return True
