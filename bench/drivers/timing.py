"""The same clock and the same rounds for every engine."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping

from bench.drivers.protocol import Load, Result

Work = Callable[[float], int]
"""Starts instances for that many seconds (for 0, one batch), finishes them, and returns the number of steps."""

_IDLE_DELAY_S = 0.005
_TRIAL_SHARE_OF_ROUND = 0.3
_TRIALS = 5


def repeat_batch(batch: Callable[[], int]) -> Work:
    def work(seconds: float) -> int:
        deadline = time.perf_counter() + seconds
        steps = batch()
        while time.perf_counter() < deadline:
            steps += batch()
        return steps

    return work


def measure_best(load: Load, settings: Mapping[str, Work]) -> Result:
    """Give each setting short trials, then report the winner's best figure."""
    figure, pick = _METRICS[load.figure]
    winner = next(iter(settings))
    if len(settings) > 1:
        # The trials are interleaved, so that a cold cache or a stall cannot eliminate the best setting.
        trial_s = load.round_s * _TRIAL_SHARE_OF_ROUND
        _, winner = pick((figure(settings[name], trial_s), name) for name in [*settings] * _TRIALS)
    values = [figure(settings[winner], load.round_s) for _ in range(load.rounds)]
    return Result(pick(values), winner)


def _measure_steps_per_s(work: Work, seconds: float) -> float:
    started_s = time.perf_counter()
    return work(seconds) / (time.perf_counter() - started_s)


def _measure_latency_ms(work: Work, seconds: float) -> float:
    deadline, duration_s = time.perf_counter() + seconds, []
    while not duration_s or time.perf_counter() < deadline:
        time.sleep(_IDLE_DELAY_S)
        started_s = time.perf_counter()
        work(0)
        duration_s.append(time.perf_counter() - started_s)
    return statistics.median(duration_s) * 1000


def _count_flushes(work: Work, seconds: float) -> float:
    """Needs flushes.c preloaded."""
    count = ctypes.CDLL(None).bench_flush_count
    before = count()
    work(0)
    return count() - before


# The minimum flush count is reported, so that a checkpoint or heartbeat cannot pass for a commit.
_METRICS = {
    "steps_per_s": (_measure_steps_per_s, max),
    "latency_ms": (_measure_latency_ms, min),
    "flushes": (_count_flushes, min),
}
