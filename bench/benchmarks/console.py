"""The console and searches on a large database."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def console(bench: Bench) -> Outcome:
    """the slowest console page with a million instances"""
    return Outcome("ms", bench.run("console", workload="instances1000000"), goal=Goal("under", 200))


def console_postgres(bench: Bench) -> Outcome:
    """the slowest console page with a million instances, on PostgreSQL"""
    return Outcome("ms", bench.run("console", workload="instances1000000", store="postgres"), goal=Goal("under", 200))


def search(bench: Bench) -> Outcome:
    """the slowest page of a filter, alone or with a label, with a million instances"""
    return Outcome("ms", bench.run("search", workload="instances1000000"), goal=Goal("under", 50))


def search_postgres(bench: Bench) -> Outcome:
    """the slowest page of a filter, alone or with a label, with a million instances, on PostgreSQL"""
    return Outcome("ms", bench.run("search", workload="instances1000000", store="postgres"), goal=Goal("under", 50))


BENCHMARKS = [console, console_postgres, search, search_postgres]
