"""The builder and the bare core, against peers in memory."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def _measure_builder(bench: Bench, inline: bool) -> Outcome:
    result = bench.run("builder", store="memory", inline=inline)
    return Outcome("steps/s", result, bench.run("spiff", store="memory"), Goal("at least", 3))


def builder(bench: Bench) -> Outcome:
    """seq10 on the builder in memory, completed inside dispatch"""
    return _measure_builder(bench, inline=True)


def builder_queue(bench: Bench) -> Outcome:
    """seq10 on the builder in memory, a call for each task"""
    return _measure_builder(bench, inline=False)


def _measure_core(bench: Bench, workload: str, goal: Goal | None) -> Outcome:
    result, peer = (bench.run(name, workload=workload, store="memory") for name in ("core", "camunda"))
    return Outcome("steps/s", result, peer, goal)


def core_seq10(bench: Bench) -> Outcome:
    """seq10 on the bare core"""
    return _measure_core(bench, "seq10", None)


def core_loop1000(bench: Bench) -> Outcome:
    """loop1000 on the bare core"""
    return _measure_core(bench, "loop1000", Goal("at least", 2))


def core_fan1000(bench: Bench) -> Outcome:
    """fan1000 on the bare core"""
    return _measure_core(bench, "fan1000", Goal("at least", 2))


BENCHMARKS = [builder, builder_queue, core_seq10, core_loop1000, core_fan1000]
