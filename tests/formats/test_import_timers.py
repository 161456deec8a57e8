"""Timers as Camunda 7, Camunda 8 and Operaton write them."""

import pytest

import towpath as tp
from tests.support.bpmn_xml import build_document, build_extensions, build_process, build_single_element_document
from towpath.testing import Simulation

NEW_YEAR = "2030-01-01T00:00:00Z"  # A Tuesday.


def build_timer(value, tag="timeCycle"):
    return f"<timerEventDefinition><{tag}>{value}</{tag}></timerEventDefinition>"


def build_intermediate_file(value, tag="timeCycle"):
    return build_single_element_document(
        f"<intermediateCatchEvent id='x'>{build_timer(value, tag)}</intermediateCatchEvent>"
    )


def build_boundary_file(cycle):
    boundary = f"<boundaryEvent id='t' attachedToRef='x' cancelActivity='false'>{build_timer(cycle)}</boundaryEvent>"
    return build_document(build_process(f"<userTask id='x'/><userTask id='remind'/>{boundary}", "s x e", "t remind"))


def set_platform(data, platform, host="camunda.org"):
    attributes = f"xmlns:m='http://{host}/schema/modeler/1.0' m:executionPlatform='{platform}' "
    return data.replace(b"definitions ", f"definitions {attributes}".encode(), 1)


def import_cycle(data):
    return tp.import_bpmn(data).only().nodes["x"].config.timer_cycle


@pytest.mark.parametrize(
    ("cycle", "platform", "expected_count"),
    [
        ("0 0 9 1-7 * MON", "Camunda Cloud", 1),
        ("0 0 9 * * SAT-SUN", "Camunda Cloud", 8),
        ("@daily", "Camunda Cloud", 31),
        ("0/20 0 9 1 * ?", "Camunda Cloud", 3),
        ("0 0 9 ? * 2", "Camunda Cloud", 5),
        ("0 0 9 ? * 2", "Camunda Platform", 4),
        ("0 0 9 ? * 2 2030", "Camunda Platform", 4),
        ("0 0 9 ? * 2 2029", "Camunda Platform", 0),
        ("R3/2030-01-30T09:00:00+01:00[Europe/Berlin]/P1D", "Camunda Cloud", 2),
        ("R3/2029-12-31T09:00:00Z/P1D", "Camunda Platform", 2),
        ("R3/2020-01-01T09:00:00Z/P1D", "Camunda Platform", 0),
    ],
)
def test_boundary_cycle_fires_as_in_camunda_after_export_and_import(cycle, platform, expected_count):
    imported = tp.import_bpmn(set_platform(build_boundary_file(cycle), platform)).only()
    reimported = tp.import_bpmn(set_platform(tp.export_to_bpmn(imported).encode(), platform)).only()
    assert reimported.nodes["t"] == imported.nodes["t"]
    with Simulation(now=NEW_YEAR) as simulation:
        simulation.deploy(reimported)
        simulation.start("p")
        assert simulation.advance("P31D").waiting.count("remind") == expected_count


def test_weekday_numbering_follows_the_extensions_in_use():
    data = build_intermediate_file("0 0 9 ? * 6#3")
    assert import_cycle(data.replace(b"<process ", b"<process c:historyTimeToLive='5' ")) == "0 0 9 ? * FRI#3"
    assert import_cycle(data.replace(b"<process ", b"<process z:modelerTemplate='a' ")) == "0 0 9 ? * 6#3"
    with pytest.raises(tp.InvalidDefinition, match="Write weekday names"):
        import_cycle(data)
    assert import_cycle(build_intermediate_file("0 0 9 * * 1-5")) == "0 0 9 * * 1-5"


@pytest.mark.parametrize(
    ("tag", "value", "context", "expected_delay"),
    [
        ("timeDate", "2030-01-01T09:00:00+01:00[Europe/Berlin]", {}, "PT7H59M59S"),
        ("timeDate", "=due", {"due": "2030-01-01T09:00:00@Europe/Berlin"}, "PT7H59M59S"),
        ("timeCycle", "R/2029-01-01T00:10:00Z/PT1H", {}, "PT9M59S"),
        ("timeDuration", "=remaining", {"remaining": "-PT5M"}, None),
        ("timeDuration", "${remaining}", {"remaining": "PT-5M"}, None),
        ("timeDuration", "-P1D", {}, None),
        ("timeCycle", "R2/2020-01-01T00:00:00Z/P1D", {}, None),
    ],
)
def test_intermediate_timer_fires_when_due(tag, value, context, expected_delay):
    with Simulation(now=NEW_YEAR) as simulation:
        simulation.deploy(tp.import_bpmn(build_intermediate_file(value, tag)).only())
        observation = simulation.start("p", context)
        if expected_delay:
            assert simulation.advance(expected_delay).state == "WAITING"
            observation = simulation.advance("PT1S")
        assert observation.state == "SUCCEEDED"


def test_operaton_file_is_read_like_a_camunda_7_file():
    retries = build_extensions(
        "<fox:failedJobRetryTimeCycle xmlns:fox='http://www.operaton.com/fox'>R5/PT5M</fox:failedJobRetryTimeCycle>"
    )
    data = build_single_element_document(
        f"<intermediateCatchEvent id='x'>{retries}{build_timer('0 0 9 ? * 2')}</intermediateCatchEvent>"
    )
    imported = tp.import_bpmn(set_platform(data, "Operaton", "operaton.org"))
    assert imported.only().nodes["x"].config.timer_cycle == "0 9 * * MON"
    assert ["failedJobRetryTimeCycle" in warning.message for warning in imported.warnings] == [True]
