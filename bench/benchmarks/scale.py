"""Costs with many children, subscriptions and timers."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def children(bench: Bench) -> Outcome:
    """a child among 10,000 against one among 100"""
    many, few = (bench.run("scale", workload=name) for name in ("children10000", "children100"))
    return Outcome("us", many, few, Goal("at most", 2))


def signal(bench: Bench) -> Outcome:
    """the slowest seq1 during a signal to 50,000 instances"""
    return Outcome("ms", bench.run("scale", workload="signal50000"), goal=Goal("under", 1000))


def send(bench: Bench) -> Outcome:
    """a send among 100,000 waits against one among 100"""
    many, few = (bench.run("scale", workload=name) for name in ("waits100000", "waits100"))
    return Outcome("us", many, few, Goal("at most", 2))


def timers(bench: Bench) -> Outcome:
    """100,000 timers due at once, until all have fired"""
    return Outcome("s", bench.run("scale", workload="timers100000"), goal=Goal("under", 10))


def memory(bench: Bench) -> Outcome:
    """a worker's peak memory with a million instances waiting"""
    peak = bench.run("scale", workload="memory1000000", database=bench.create_large_database())
    return Outcome("MB", peak, goal=Goal("under", 150))


BENCHMARKS = [children, signal, send, timers, memory]
