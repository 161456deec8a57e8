"""Builds small BPMN documents in the form that modelling tools write."""

from itertools import pairwise


def build_document(*processes, declarations=""):
    return f"""<definitions xmlns="http://www.omg.org/spec/BPMN/20100524/MODEL" targetNamespace="urn:test"
        xmlns:c="http://camunda.org/schema/1.0/bpmn" xmlns:z="http://camunda.org/schema/zeebe/1.0"
        xmlns:other="urn:other">{declarations}{"".join(processes)}</definitions>""".encode()


def build_process(body="", *paths, id="p", executable="true"):
    """The start event `s` and the end event `e` are added if `paths` names them."""
    ends = "".join(
        tag
        for key, tag in (("s", "<startEvent id='s'/>"), ("e", "<endEvent id='e'/>"))
        if key in " ".join(paths).split()
    )
    return f"<process id='{id}' isExecutable='{executable}'>{ends}{body}{build_flows(*paths)}</process>"


def build_flows(*paths):
    return "".join(build_flow(*pair) for path in paths for pair in pairwise(path.split()))


def build_flow(source, target, condition=None):
    body = f"<conditionExpression><![CDATA[{condition}]]></conditionExpression>" if condition else ""
    return f"<sequenceFlow id='{source}-{target}' sourceRef='{source}' targetRef='{target}'>{body}</sequenceFlow>"


def build_extensions(text):
    return f"<extensionElements>{text}</extensionElements>"


def build_single_element_document(element, declarations=""):
    """Return a document whose only activity is `element`, with the id `x`."""
    return build_document(build_process(element, "s x e"), declarations=declarations)
