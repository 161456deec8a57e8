"""Implementations of `RetryPolicy`."""

from dataclasses import dataclass
from math import inf
from typing import TypedDict

from towpath._util.concurrency import compute_backoff_ms
from towpath._util.errors import InvalidValue


class ExponentialBackoffRetryPolicyOptions(TypedDict, total=False):
    """The keyword arguments of `ExponentialBackoffRetryPolicy`."""

    max_attempts: int
    base_delay_ms: float
    max_delay_ms: float
    jitter: bool


class FixedDelayRetryPolicyOptions(TypedDict, total=False):
    """The keyword arguments of `FixedDelayRetryPolicy`."""

    max_attempts: int
    delay_ms: float


@dataclass(frozen=True, kw_only=True)
class ExponentialBackoffRetryPolicy:
    """The delay doubles from `base_delay_ms` up to `max_delay_ms`. `jitter` shortens each by up to a half."""

    max_attempts: int = 5
    base_delay_ms: float = 50
    max_delay_ms: float = 2000
    jitter: bool = True

    def __post_init__(self) -> None:
        _check_options(self.max_attempts, base_delay_ms=self.base_delay_ms, max_delay_ms=self.max_delay_ms)

    def next_delay_ms(self, attempt: int) -> float | None:
        """Return the delay after the failed `attempt`, counted from 1, or None once `max_attempts` is reached."""
        if attempt >= self.max_attempts:
            return None
        return compute_backoff_ms(attempt, self.base_delay_ms, self.max_delay_ms, jitter=self.jitter)


@dataclass(frozen=True, kw_only=True)
class FixedDelayRetryPolicy:
    """Makes up to `max_attempts` attempts, `delay_ms` apart."""

    max_attempts: int = 3
    delay_ms: float = 1000

    def __post_init__(self) -> None:
        _check_options(self.max_attempts, delay_ms=self.delay_ms)

    def next_delay_ms(self, attempt: int) -> float | None:
        """Return the delay after the failed `attempt`, counted from 1, or None once `max_attempts` is reached."""
        return self.delay_ms if attempt < self.max_attempts else None


def _check_options(max_attempts: int, **delays_ms: float) -> None:
    if not max_attempts >= 1:
        raise InvalidValue(f"max_attempts must be at least 1, not {max_attempts!r}")
    for name, delay_ms in delays_ms.items():
        if not 0 <= delay_ms < inf:
            raise InvalidValue(f"{name} must be a finite number, 0 or more, not {delay_ms!r}")
