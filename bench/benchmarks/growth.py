"""Costs at large sizes."""

from typing import Any

from bench.drivers.protocol import Result
from bench.harness import Bench
from bench.report import Goal, Outcome


def _measure_step_cost(bench: Bench, name: str, **load: Any) -> Result:
    return Result(1e6 / bench.run("app", **load).value, name)


def long_loop(bench: Bench) -> Outcome:
    """a step of loop10000 against a step of loop100"""
    long, short = (_measure_step_cost(bench, name, workload=name, in_flight=1) for name in ("loop10000", "loop100"))
    return Outcome("us", long, short, Goal("at most", 1.2))


def wide_fork(bench: Bench) -> Outcome:
    """a step of fan10000 against a step of fan100"""
    wide, narrow = (_measure_step_cost(bench, name, workload=name, in_flight=1) for name in ("fan10000", "fan100"))
    return Outcome("us", wide, narrow, Goal("at most", 1.5))


def big_variable(bench: Bench) -> Outcome:
    """a step of loop1000 beside a 1 MB variable against one beside 1 KB"""
    big, small = (
        _measure_step_cost(bench, name, workload="loop1000", in_flight=1, padding_bytes=size)
        for name, size in (("1 MB", 1_000_000), ("1 KB", 1000))
    )
    return Outcome("us", big, small, Goal("at most", 1.5))


def full_store(bench: Bench) -> Outcome:
    """a step of seq10 with a million instances waiting against one with none"""
    full = _measure_step_cost(bench, "a million", database=bench.create_large_database())
    return Outcome("us", full, _measure_step_cost(bench, "none"), Goal("at most", 1.5))


def validation(bench: Bench) -> Outcome:
    """validation of 10,000 nodes, slowest shape"""
    return Outcome("s", bench.run("validator", workload="nodes10000", figure="seconds"), goal=Goal("under", 1))


def variable_check(bench: Bench) -> Outcome:
    """the variable check of 10,000 nodes that each write and read a variable, slowest shape"""
    return Outcome("s", bench.run("validator", workload="variables10000", figure="seconds"), goal=Goal("under", 1))


def validate_cli(bench: Bench) -> Outcome:
    """towpath validate on the demo's YAML file, whole process, median"""
    return Outcome("ms", bench.run("command", figure="latency_ms"), goal=Goal("under", 200))


BENCHMARKS = [long_loop, wide_fork, big_variable, full_store, validation, variable_check, validate_cli]
