import pytest

import towpath as tp


def list_delays_ms(policy, count):
    return [policy.next_delay_ms(attempt) for attempt in range(1, count + 1)]


def test_default_delays():
    assert list_delays_ms(tp.ExponentialBackoffRetryPolicy(jitter=False), 5) == [50, 100, 200, 400, None]
    assert list_delays_ms(tp.FixedDelayRetryPolicy(), 3) == [1000, 1000, None]


def test_jitter_stays_within_the_upper_half_of_max_delay():
    capped_delays_ms = list_delays_ms(tp.ExponentialBackoffRetryPolicy(max_attempts=5000), 2000)[6:]
    assert 1000 <= min(capped_delays_ms) < max(capped_delays_ms) <= 2000


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"base_delay_ms": -1}, {"max_delay_ms": float("nan")}])
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(tp.InvalidValue, match=next(iter(options))):
        tp.ExponentialBackoffRetryPolicy(**options)
