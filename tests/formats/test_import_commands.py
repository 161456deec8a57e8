"""Every command and function that accepts a definition accepts a BPMN file."""

import json

import pytest

import towpath as tp
from tests.support.bpmn_xml import build_document, build_process, build_single_element_document
from towpath.cli import main
from towpath.testing import run_scenario

CHILD = build_process("<startEvent id='i'/><serviceTask id='pack'/><endEvent id='o'/>", "i pack o", id="child")
PARTNER = build_process("<complexGateway id='c'/>", id="partner", executable="false")
COLLABORATION = build_document(CHILD, PARTNER, build_process("<callActivity id='x' calledElement='child'/>", "s x e"))


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.bpmn").write_bytes(COLLABORATION)
    return tmp_path


def test_validate_deploy_and_run_take_every_process(directory, capsys):
    assert main(["validate", "model.bpmn"]) == 0
    warning, *valid = capsys.readouterr().out.splitlines()
    assert ("'partner'" in warning, valid) == (True, ["model.bpmn: p is valid", "model.bpmn: child is valid"])
    assert main(["deploy", "model.bpmn", "--db", "a.db", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert ([item["id"] for item in json.loads(stdout)], "not executable" in stderr) == (["p", "child"], True)
    (directory / "handlers.py").write_text("def pack():\n    open('packed', 'w').close()\n")
    assert main(["run", "model.bpmn", "--handlers", "handlers.py", "--db", "b.db"]) == 0
    assert (directory / "packed").exists()


def test_a_scenario_takes_every_process():
    scenario = {"definitions": ["model.bpmn"], "steps": [{"complete": "child/pack"}]}
    assert run_scenario(scenario)[-1].observed["state"] == "SUCCEEDED"


@pytest.mark.parametrize("function", [tp.load_definition, tp.draw, tp.export_to_bpmn])
def test_single_definition_functions_need_a_process_id(function):
    with pytest.raises(tp.InvalidDefinition, match=r'several processes \("p", "child"\)'):
        function("model.bpmn")
    with pytest.raises(tp.InvalidDefinition, match="no process 'other'"):
        function("model.bpmn#other")
    assert "pack" in str(function("model.bpmn#child"))


async def test_app_deploys_the_named_process(app):
    async with app:
        assert (await app.deploy("model.bpmn#child")).id == "child"


def test_import_writes_a_file_per_process_and_overwrites_only_with_force(directory, capsys):
    command = ["import", "model.bpmn", "--out", "out"]
    assert main(command) == main(command) == 0
    assert tp.load_definition("out/p.json") == tp.load_definition("model.bpmn#p")
    (directory / "out/p.json").unlink()
    (directory / "out/child.json").write_text("mine")
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert [item.read_text() for item in (directory / "out").iterdir()] == ["mine"]
    assert main([*command, "--force", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"] == ["out/p.json", "out/child.json"]


def test_process_id_cannot_escape_the_output_directory(directory):
    (directory / "a.bpmn").write_bytes(build_document(build_process("", "s e", id="../a/b")))
    assert main(["import", "a.bpmn", "--out", "out"]) == 0
    assert [item.name for item in (directory / "out").iterdir()] == ["%2E.%2Fa%2Fb.json"]


@pytest.mark.parametrize("command", [["import", "--out", "out"], ["deploy", "--db", "out"], ["draw"], ["export"]])
def test_rejection_lists_every_element_and_writes_nothing(directory, capsys, command):
    (directory / "a.bpmn").write_bytes(build_single_element_document("<complexGateway id='x'/><transaction id='y'/>"))
    assert main([*command, "a.bpmn"]) == 1
    stdout, stderr = capsys.readouterr()
    assert (stdout, "'x'" in stderr, "'y'" in stderr, (directory / "out").exists()) == ("", True, True, False)
