"""Reports the elements and attributes that the import did not read. Each is ignored, warned about or rejected."""

import re

from towpath._util.text import abbreviate
from towpath.formats.bpmn.importer.reader import ProcessReader
from towpath.formats.bpmn.importer.xml_elements import XmlElement

# The namespaces of drawing tools, simulators and XML itself, which do not affect execution.
_IGNORED_NAMESPACE = re.compile(
    r"\{https?://([\w-]+\.)*("
    r"w3\.org|bpmn\.io|omg\.org/spec/BPMN/non-normative|(camunda|operaton)\.org/schema/(modeler|conversion)|w4\.eu/spec/BPMN/\d+/GRAPH|signavio\.com|trisotech\.com"
    r"|bpsim\.org|boc-group\.com|boc-eu\.com|itp-commerce\.com|bizagi\.com|yaoqiang\.org|sourceforge\.net|purl\.org/rss"
    r"|flowable\.org/(design|modeler)|activiti\.com/modeler|qbp-simulator\.com|visual-paradigm\.com"
    r")[/}]"
)


def _qualify_names(bpmn: str, camunda: str, zeebe: str) -> frozenset[str]:
    prefixed = [f"camunda:{name}" for name in camunda.split()] + [f"zeebe:{name}" for name in zeebe.split()]
    return frozenset(bpmn.split() + prefixed)


_TEMPLATES = "modelerTemplate modelerTemplateVersion modelerTemplateIcon"
_IGNORED_ATTRIBUTES = _qualify_names(
    "id name isExecutable isClosed processType isImmediate gatewayDirection implementation operationRef textFormat"
    " itemRef structureRef evaluatesToTypeRef definitionalCollaborationRef isInterrupting parallelMultiple",
    "async asyncBefore asyncAfter exclusive historyTimeToLive versionTag isStartableInTasklist formKey formRef"
    f" formRefBinding formRefVersion formHandlerClass formFieldValidation diagramRelationId {_TEMPLATES}",
    _TEMPLATES,
)
_DEFAULT_VALUES = {
    "startQuantity": "1",
    "completionQuantity": "1",
    "isForCompensation": "false",
    "triggeredByEvent": "false",
    "instantiate": "false",
    "eventGatewayType": "Exclusive",
    "behavior": "All",
    "local": "false",
    "bindingType": "latest",
    "camunda:calledElementBinding": "latest",
}
_IGNORED_ELEMENTS = _qualify_names(
    "documentation incoming outgoing laneSet textAnnotation association group dataObject dataObjectReference"
    " dataStoreReference property ioSpecification dataInput dataOutput inputSet outputSet categoryValueRef auditing"
    " monitoring rendering performer operationRef supportedInterfaceRef source target"
    # Declarations do nothing until an element refers to them.
    " message signal error escalation itemDefinition interface dataStore category resource import relationship"
    " collaboration partnerEntity partnerRole endPoint correlationProperty globalTask globalUserTask"
    " globalManualTask globalScriptTask globalBusinessRuleTask di:BPMNDiagram",
    "formData formProperty",
    "formDefinition userTaskForm userTask versionTag",
)
_NO_PRIORITIES = "Jobs have no priority here."
_NO_DEADLINES = "Add a timer boundary event if something must happen then."
_NO_STARTERS = "Check who may start an instance in your own code."
_RETRIES = "Set the retries where you register the handler."
_WARNINGS = {
    "retries": _RETRIES,
    "camunda:failedJobRetryTimeCycle": _RETRIES,
    "camunda:jobPriority": _NO_PRIORITIES,
    "camunda:taskPriority": _NO_PRIORITIES,
    "camunda:priority": "The inbox has no priorities.",
    "zeebe:priorityDefinition": "The inbox has no priorities.",
    "camunda:dueDate": _NO_DEADLINES,
    "camunda:followUpDate": _NO_DEADLINES,
    "zeebe:taskSchedule": _NO_DEADLINES,
    "camunda:initiator": "Pass that variable when you start an instance.",
    "camunda:candidateStarterGroups": _NO_STARTERS,
    "camunda:candidateStarterUsers": _NO_STARTERS,
    "businessKey": "Only a camunda:in of a call activity passes a business key.",
}
_USER_TASK_ONLY = ("camunda:assignee", "camunda:candidateGroups", "camunda:candidateUsers")
_NO_COMPENSATION = "Model the undoing as ordinary tasks after an error boundary event."
ADVICE = {
    "camunda:script": "Scripts are never run. Compute the value in a task's handler.",
    "camunda:caseRef": "Model the CMMN case as a process.",
    "camunda:errorEventDefinition": "Raise the error in the handler.",
    "compensateEventDefinition": _NO_COMPENSATION,
    "cancelEventDefinition": _NO_COMPENSATION,
    "isForCompensation": _NO_COMPENSATION,
    "transaction": f"Use an embedded subprocess. {_NO_COMPENSATION}",
    "conditionalEventDefinition": "Send a message when the condition becomes true, and catch that.",
    "complexGateway": "Use exclusive, parallel or inclusive gateways.",
    "adHocSubProcess": "Use an embedded subprocess with an inclusive gateway.",
    "standardLoopCharacteristics": "Draw the loop with an exclusive gateway.",
    "instantiate": "Use message start events.",
}


def report_unhandled_elements(reader: ProcessReader, root: XmlElement) -> None:
    pending = [root]
    while pending:
        element = pending.pop()
        for name, value in element.attributes.items():
            if name in element.unread and value.strip() not in ("", _DEFAULT_VALUES.get(name)):
                if name in _USER_TASK_ONLY:
                    reader.warn(element, f"has {name}, which means something only on a user task. Remove it.")
                elif name not in _IGNORED_ATTRIBUTES:
                    _report(reader, element, name, f"{name}={abbreviate(value)}")
        for child in element.children:
            if not child.is_read:
                _report_element(reader, child)
        pending += [child for child in reversed(element.children) if child.is_read]


def _report_element(reader: ProcessReader, element: XmlElement) -> None:
    if element.tag in ("dataInputAssociation", "dataOutputAssociation"):
        if element.find_all("assignment", "transformation"):
            reader.reject(element, "has a data association that computes values. Use an input or output mapping.")
    elif element.tag not in _IGNORED_ELEMENTS:
        _report(reader, element, element.tag, f"<{element.tag}>")
    elif any(item.get("defaultValue") or item.tag == "camunda:constraint" for item in element.walk()):
        reader.warn(element, "has a form with defaults or constraints, which are not applied. Apply them in your form.")


def _report(reader: ProcessReader, element: XmlElement, name: str, description: str) -> None:
    if name in _WARNINGS:
        reader.warn(element, f"has {description}, which is not applied. {_WARNINGS[name]}")
    elif not name.startswith("modeler:") and not _IGNORED_NAMESPACE.match(name):
        advice = ADVICE.get(name, "Remove it, or do its work in a task.")
        reader.reject(element, f"has {description}, which is not supported. {advice}")
