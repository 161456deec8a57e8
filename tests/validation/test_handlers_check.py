"""The checks of registered handlers in `deploy` and `validate --app`."""

import subprocess
import sys
from typing import TypedDict

import pytest

import towpath as tp
from towpath.testing import Simulation

DEFINITION = """
id: loan
inputSchema: {type: object, properties: {amount: {type: number}}, required: [amount]}
nodes:
  start: {nodeType: START}
  score: {nodeType: TASK, config: {taskType: score}}
  pay: {nodeType: TASK, config: {taskType: scores}}
  end: {nodeType: END}
edges:
  - {sourceNodeID: start, destinationNodeID: score}
  - {sourceNodeID: score, destinationNodeID: pay}
  - {sourceNodeID: pay, destinationNodeID: end}
"""


async def test_deploy_rejects_a_parameter_that_is_never_written(tmp_path):
    (path := tmp_path / "loan.yaml").write_text(DEFINITION)
    app = tp.App(f"sqlite:///{tmp_path}/test.db")
    app.task("score")(lambda amont, job, rate=1: None)
    async with app:
        with pytest.raises(tp.InvalidDefinition, match=r"UNDEFINED_VARIABLE.*'amont'.*Did you mean 'amount'\?$"):
            await app.deploy(path)
        assert await app.deployments() == []


def test_validate_names_a_missing_handler(tmp_path):
    (tmp_path / "loan.yaml").write_text(DEFINITION)
    (tmp_path / "shop.py").write_text("import towpath\napp = towpath.App()\napp.task('score')(lambda amount: 1)")
    command = [sys.executable, "-m", "towpath", "validate", "loan.yaml", "--app", "shop.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "MISSING_HANDLER" in output
    assert "Did you mean 'score'?" in output


def test_cli_deploy_stores_no_file_if_a_later_one_fails_the_check(tmp_path):
    (tmp_path / "first.yaml").write_text(DEFINITION.replace("loan", "first").replace("Type: score}", "Type: other}"))
    (tmp_path / "loan.yaml").write_text(DEFINITION)
    source = "import towpath\napp = towpath.App('sqlite:///shop.db')\napp.task('score')(lambda amont: 1)"
    (tmp_path / "shop.py").write_text(source)
    command = [sys.executable, "-m", "towpath", "deploy", "first.yaml", "loan.yaml", "--app", "shop.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode != 0
    assert "loan.yaml" in process.stderr
    assert "UNDEFINED_VARIABLE" in process.stderr
    assert not (tmp_path / "shop.db").exists()


def test_sync_deploy_rejects_a_parameter_that_the_payload_omits(tmp_path):
    (path := tmp_path / "loan.yaml").write_text(
        DEFINITION.replace("Type: score}", "Type: score, payloadVariables: []}")
    )
    app = tp.App(f"sqlite:///{tmp_path}/test.db")
    app.task("score")(lambda amount: None)
    with app.sync, pytest.raises(tp.InvalidDefinition, match=r"omits 'amount' from config\.payloadVariables"):
        app.sync.deploy(path)


async def test_simulation_checks_handlers(tmp_path):
    (path := tmp_path / "loan.yaml").write_text(DEFINITION)
    app = tp.App()
    app.task("score")(lambda amont: None)
    async with Simulation(app) as simulation:
        with pytest.raises(tp.InvalidDefinition, match="Did you mean 'amount'"):
            await simulation.deploy(path)


class RateEvaluator:
    def evaluate(self, rule, data):
        return tp.JsonLogicEvaluator().evaluate(rule, data | {"rate": 3})


async def test_custom_evaluator_can_supply_a_variable():
    steps, input_type = tp.assign(copy=tp.var("rate")), TypedDict("Input", {})
    with pytest.raises(tp.InvalidBlock, match="reads 'rate'"):
        tp.workflow("loan", steps, input=input_type)
    async with Simulation(tp.App(condition_evaluator=RateEvaluator())) as simulation:
        await simulation.deploy(tp.workflow("loan", steps, input=input_type, has_custom_evaluator=True))
        assert (await simulation.start("loan")).context == {"copy": 3}
