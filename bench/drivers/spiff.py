"""SpiffWorkflow, in memory or saved to SQLite at the start, after each task and at the end.

The instance stays live between saves and is never read back, and it has no history to write.
"""

import contextlib
import itertools
import sqlite3
import time
from importlib.metadata import version

from SpiffWorkflow.bpmn.parser import BpmnParser
from SpiffWorkflow.bpmn.script_engine import PythonScriptEngine
from SpiffWorkflow.bpmn.serializer import BpmnWorkflowSerializer
from SpiffWorkflow.bpmn.specs import BpmnProcessSpec
from SpiffWorkflow.bpmn.workflow import BpmnWorkflow
from SpiffWorkflow.util.task import TaskState

from bench.drivers import databases, timing, workloads
from bench.drivers.protocol import Load, Result, check, serve

# Its steps get slower as an instance grows, so stopping a long instance early overstates its speed.
_MAX_INSTANCE_DURATION_S = 0.5
_LONG_INSTANCE_STEPS = 1000


class Handlers(PythonScriptEngine):
    """Calls the handler directly, so that exec() is not part of the cost."""

    calls = 0

    def execute(self, task, script, external_context=None):
        self.calls += 1
        task.data["i"] = task.data.get("i", 0) + 1
        return True


class Driver:
    def __init__(self, load: Load, db: sqlite3.Connection | None, *, definition_apart: bool, from_last: bool) -> None:
        kind, self.size = load.shape
        parser = BpmnParser()
        parser.add_bpmn_str(workloads.build_bpmn(kind, self.size))
        self.spec, self.db, self.from_last = parser.get_spec("p"), db, from_last
        self.handlers, self.serializer = Handlers(), BpmnWorkflowSerializer()
        self.last_finished_row = self.row = None
        if definition_apart:
            self.serializer.registry.register(BpmnProcessSpec, lambda spec: {}, lambda saved: self.spec)

    def run_instance(self) -> int:
        self.handlers.calls, self.row = 0, None
        workflow = BpmnWorkflow(self.spec, script_engine=self.handlers)
        self._save(workflow)
        if self.from_last:
            deadline = time.perf_counter() + _MAX_INSTANCE_DURATION_S
            while task := self._find_ready_task(workflow):
                task.run()
                self._save_after(task)
                if self.size >= _LONG_INSTANCE_STEPS and time.perf_counter() > deadline:
                    return self.handlers.calls
        else:
            workflow.do_engine_steps(did_complete_task=self._save_after if self.db else None)
        self._save(workflow)
        check("success", workflow.is_completed() and workflow.success, True)
        check("handler calls", self.handlers.calls, self.size)
        self.last_finished_row = self.row
        return self.size

    def check_stored(self) -> None:
        if self.db and self.last_finished_row:
            (text,) = self.db.execute("SELECT state FROM instance WHERE id=?", (self.last_finished_row,)).fetchone()
            check("stored as completed", self.serializer.deserialize_json(text).is_completed(), True)

    def _find_ready_task(self, workflow):
        near = workflow.get_next_task(workflow.last_task, state=TaskState.READY)
        return near or workflow.get_next_task(state=TaskState.READY)

    def _save_after(self, task) -> None:
        if self.db and hasattr(task.task_spec, "script"):
            self._save(task.workflow)

    def _save(self, workflow) -> None:
        if not self.db:
            return
        text = self.serializer.serialize_json(workflow)
        if self.row:
            self.db.execute("UPDATE instance SET state=? WHERE id=?", (text, self.row))
        else:
            self.row = self.db.execute("INSERT INTO instance (state) VALUES (?)", (text,)).lastrowid


def run(load: Load) -> Result:
    with contextlib.ExitStack() as stack:
        db = None
        if load.store != "memory":
            check("store", load.store, "sqlite")
            db = sqlite3.connect(stack.enter_context(databases.create_sqlite_file()), isolation_level=None)
            stack.callback(db.close)
            db.execute("PRAGMA synchronous=FULL")
            db.execute("CREATE TABLE instance (id INTEGER PRIMARY KEY, state TEXT)")
        # Its search from the root stops at depth 1000.
        searches = [True] if load.shape[1] >= _LONG_INSTANCE_STEPS else [True, False]
        drivers = {}
        for apart, from_last in itertools.product([True, False] if db else [False], searches):
            name = "definition apart, " * apart + ("search from last task" if from_last else "search from root")
            drivers[name] = Driver(load, db, definition_apart=apart, from_last=from_last)
        result = timing.measure_best(
            load, {name: timing.repeat_batch(driver.run_instance) for name, driver in drivers.items()}
        )
        for driver in drivers.values():
            driver.check_stored()
    return result


if __name__ == "__main__":
    serve(f"SpiffWorkflow {version('SpiffWorkflow')}", run)
