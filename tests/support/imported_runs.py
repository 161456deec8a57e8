"""Runs a BPMN file under real handlers that record their variables."""

from contextlib import contextmanager

import pytest

import towpath as tp
from towpath.formats.bpmn.importer import import_bpmn
from towpath.model.nodes import TaskNode
from towpath.testing import Simulation


@contextmanager
def run_imported(data, context=None, **results):
    """Yields the simulation, its first observation, and the type and variables of each job so far.

    A keyword argument is the result of that task type, an error to raise, or a function of the variables.
    """
    drafts, calls = import_bpmn(data).definitions, []
    app = tp.App()

    def register(task_type):
        @app.task(task_type)
        async def handler(job: tp.Job):
            calls.append((task_type, job.context))
            result = results.get(task_type)
            if isinstance(result, Exception):
                raise result
            return result(job.context) if callable(result) else result

    for task_type in {n.config.task_type for each in drafts for n in each.nodes.values() if isinstance(n, TaskNode)}:
        register(task_type)
    with Simulation(app) as simulation:
        for draft in drafts:
            assert import_bpmn(tp.export_to_bpmn(draft).encode()).only() == draft
            simulation.deploy(draft)
        yield simulation, simulation.start("p", context), calls


def list_task_types(calls):
    return [task_type for task_type, _ in calls]


def get_import_error(data):
    """The message of the only error."""
    with pytest.raises(tp.InvalidDefinition) as raised:
        import_bpmn(data)
    [error] = raised.value.errors
    return error.message
