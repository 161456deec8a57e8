"""`App` on SQLite against the faster peer."""

from bench.harness import Bench
from bench.report import Goal, Outcome


def seq10(bench: Bench) -> Outcome:
    """seq10, 256 in flight"""
    return Outcome("steps/s", bench.run("app"), bench.run_fastest_peer(), Goal("at least", 10))


def fan10(bench: Bench) -> Outcome:
    """fan10, 256 in flight"""
    return Outcome(
        "steps/s", bench.run("app", workload="fan10"), bench.run_fastest_peer(workload="fan10"), Goal("at least", 10)
    )


def loop1000(bench: Bench) -> Outcome:
    """loop1000, 256 in flight"""
    load = {"workload": "loop1000", "rounds": 1}  # Towpath's shortest round is 256,000 steps.
    return Outcome("steps/s", bench.run("app", **load), bench.run_fastest_peer(**load), Goal("at least", 10))


def slow_disk(bench: Bench) -> Outcome:
    """seq10, 256 in flight, 1 ms added to each flush"""
    return Outcome(
        "steps/s",
        bench.run("app", flush_delay_us=1000),
        bench.run_fastest_peer(flush_delay_us=1000),
        Goal("at least", 25),
    )


def plain_def(bench: Bench) -> Outcome:
    """seq10, 256 in flight, plain def handlers"""
    return Outcome("steps/s", bench.run("app", plain_handlers=True), bench.run_fastest_peer(), Goal("at least", 5))


def sync(bench: Bench) -> Outcome:
    """seq10 through app.sync from 64 threads"""
    return Outcome("steps/s", bench.run("app", threads=64), bench.run_fastest_peer(), Goal("at least", 5))


def idle(bench: Bench) -> Outcome:
    """one seq10 on an idle engine, median"""
    load = {"figure": "latency_ms", "in_flight": 1}
    peer = min(bench.run_peers(**load), key=lambda peer: peer.value)
    return Outcome("ms", bench.run("app", **load), peer, Goal("at least", 1.5), inverse=True)


BENCHMARKS = [seq10, fan10, loop1000, slow_disk, plain_def, sync, idle]
