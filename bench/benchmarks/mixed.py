"""The three examples mixed, through each interface, and the features around the engine."""

import sys
from importlib.util import find_spec

from bench.harness import Bench, BenchmarkUnavailable
from bench.report import Goal, Outcome


def _measure_mixed(bench: Bench, unit: str, workload: str) -> Outcome:
    return Outcome(unit, bench.run("mixed", workload=workload, in_flight=300))


def _require_linux() -> None:
    if sys.platform != "linux":
        raise BenchmarkUnavailable("needs Linux, for another process's processor time")


def mixed_library(bench: Bench) -> Outcome:
    """the three examples mixed, 300 in flight, through the library"""
    return _measure_mixed(bench, "cases/s", "library1200")


def mixed_http(bench: Bench) -> Outcome:
    """the three examples mixed, 300 in flight, through towpath serve"""
    _require_linux()
    return _measure_mixed(bench, "cases/s", "http900")


def mixed_cli(bench: Bench) -> Outcome:
    """a command beside towpath worker and 300 of the examples, whole process, median"""
    _require_linux()
    return _measure_mixed(bench, "ms", "cli303")


def outbox(bench: Bench) -> Outcome:
    """signed events to a receiver on loopback"""
    return Outcome("events/s", bench.run("events", workload="events1000"))


def tracing(bench: Bench) -> Outcome:
    """seq10, 256 in flight, with every span recorded against none"""
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        raise BenchmarkUnavailable("needs opentelemetry-sdk")
    return Outcome("steps/s", bench.run("traced"), bench.run("app"))


def export(bench: Bench) -> Outcome:
    """BPMN export of 100 nodes with layout, slowest shape"""
    return Outcome("s", bench.run("diagrams", workload="export100"), goal=Goal("under", 0.3))


def drawing(bench: Bench) -> Outcome:
    """SVG of 100 nodes, slowest shape"""
    return Outcome("s", bench.run("diagrams", workload="draw100"), goal=Goal("under", 0.3))


BENCHMARKS = [mixed_library, mixed_http, mixed_cli, outbox, tracing, export, drawing]
