"""camunda-python in memory, with its handlers called inline."""

from importlib.metadata import version

from camunda.engine import ProcessEngine
from camunda.parser import parse_bpmn_xml

from bench.drivers import timing, workloads
from bench.drivers.protocol import Load, Result, check, serve


def run(load: Load) -> Result:
    kind, size = load.shape
    model = parse_bpmn_xml(workloads.build_bpmn(kind, size, for_camunda=True))

    def work(seconds: float) -> int:
        # A new engine for each round, since it keeps every instance.
        engine = ProcessEngine()
        engine.register_delegate("work", lambda variables: {"i": variables["i"] + 1})
        engine.deploy(model)

        def run_instance() -> int:
            instance = engine.start_process_instance_by_key("p", {"i": 0})
            check("result", (instance.is_completed, instance.variables["i"]), (True, size))
            return size

        return timing.repeat_batch(run_instance)(seconds)

    return timing.measure_best(load, {"": work})


if __name__ == "__main__":
    serve(f"camunda-python {version('camunda-python')}", run)
