"""`towpath serve`."""

import shutil

from bench.harness import Bench, BenchmarkUnavailable
from bench.report import Goal, Outcome


def http(bench: Bench) -> Outcome:
    """durable starts over HTTP, 64 connections"""
    if not shutil.which("wrk"):
        raise BenchmarkUnavailable("needs wrk")
    return Outcome("starts/s", bench.run("http", in_flight=64), goal=Goal("at least", 2000))


BENCHMARKS = [http]
