"""`App` on PostgreSQL."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def postgres(bench: Bench) -> Outcome:
    """seq10, 256 in flight, on PostgreSQL"""
    result, peer = (bench.run(driver, store="postgres") for driver in ("app", "dbos"))
    return Outcome("steps/s", result, peer, Goal("at least", 30))


def pickup(bench: Bench) -> Outcome:
    """from a start to its handler in another process, on PostgreSQL, median"""
    return Outcome("ms", bench.run("pickup", store="postgres"), goal=Goal("at most", 20))


BENCHMARKS = [postgres, pickup]
