"""Towpath's validator, or its variable check alone, on every worst-case shape of graph. Reports the slowest."""

import time

from bench.drivers.protocol import Load, Result, check, serve
from tests.validation.large_shapes import INVALID, VALID, VARIABLE_SHAPES, build, build_with_variables
from towpath.formats.loading import load_definition, validate_workflow_definition
from towpath.validation.variables import check_variables


def _time_validation(name: str, node_count: int) -> float:
    definition = build((VALID | INVALID)[name], node_count)
    started_s = time.perf_counter()
    errors = validate_workflow_definition(definition).errors
    duration_s = time.perf_counter() - started_s
    check(f"{name!r} is valid", not errors, name in VALID)
    return duration_s


def _time_variable_check(name: str, node_count: int) -> float:
    definition = load_definition(build_with_variables(name, node_count))
    started_s = time.perf_counter()
    errors = list(check_variables(definition, {}, checks_expressions=True))
    duration_s = time.perf_counter() - started_s
    check(f"the errors of {name!r}", errors, [])
    return duration_s


def run(load: Load) -> Result:
    kind, node_count = load.shape
    names = list(VARIABLE_SHAPES if kind == "variables" else VALID | INVALID)
    time_shape = _time_variable_check if kind == "variables" else _time_validation
    # More rounds can only lower a shape's time, so only the shape that is slowest so far needs them.
    times_s = {name: [time_shape(name, node_count)] for name in names}
    while True:
        slowest = max(times_s, key=lambda name: min(times_s[name]))
        if len(times_s[slowest]) >= load.rounds:
            return Result(min(times_s[slowest]), slowest)
        times_s[slowest].append(time_shape(slowest, node_count))


if __name__ == "__main__":
    serve("Towpath", run)
