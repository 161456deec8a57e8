"""Evidence that the speed does not come from skipped flushes."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def flushes(bench: Bench) -> Outcome:
    """flushes to disk of one seq10 alone"""
    counted = bench.run("app", figure="flushes", in_flight=1, rounds=10, flush_delay_us=0)
    return Outcome("flushes", counted, goal=Goal("at least", 11))


BENCHMARKS = [flushes]
