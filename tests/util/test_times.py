import subprocess
import sys
from datetime import timedelta

import pytest

from towpath._util.errors import InvalidValue
from towpath._util.time import Slot, add_duration, format_instant, parse_instant_ms, parse_schedule, to_milliseconds

pytestmark = pytest.mark.filterwarnings("error")

BERLIN = "Europe/Berlin"  # In 2030, 02:00 to 03:00 is skipped on 31 March and repeated on 27 October.
START_MS = parse_instant_ms("2030-01-01")
HOUR_MS = 3_600_000


def list_due_times(schedule, armed, count):
    slot, times = schedule.get_first_slot(parse_instant_ms(armed)), []
    while slot and len(times) < count:
        times.append(format_instant(slot.due_ms)[5:16])
        fires, slot = schedule.advance(slot, slot.due_ms, 0)
        assert fires
    return times


def run_catch_up(schedule, slot, now_ms, limit):
    fired = 0
    while slot and slot.due_ms <= now_ms:
        fires, slot = schedule.advance(slot, now_ms, limit)
        fired += fires
    return fired, slot


@pytest.mark.parametrize(
    ("text", "zone", "expected"),
    [
        ("2030-01-31", None, "2030-01-31T00:00:00Z"),
        ("2030-01-31", BERLIN, "2030-01-30T23:00:00Z"),
        (" 2030-01-31 09:30 ", None, "2030-01-31T09:30:00Z"),
        ("2030-01-31t09:30:01.2509z", BERLIN, "2030-01-31T09:30:01.250Z"),
        ("2030-01-31T09:30-05:00", BERLIN, "2030-01-31T14:30:00Z"),
        ("20300131T093000+0100", None, "2030-01-31T08:30:00Z"),
        ("2030-03-31T02:30", BERLIN, "2030-03-31T01:30:00Z"),
        ("2030-10-27T02:30", BERLIN, "2030-10-27T00:30:00Z"),
        ("2030-07-31T09:00:00+02:00[Europe/Berlin]", None, "2030-07-31T07:00:00Z"),
        ("2030-07-31T09:00:00[Europe/Berlin]", "Asia/Tokyo", "2030-07-31T07:00:00Z"),
        ("2030-07-31T09:00:00@Europe/Berlin", None, "2030-07-31T07:00:00Z"),
        ("2030-10-27T02:30:00+01:00@Europe/Berlin", None, "2030-10-27T01:30:00Z"),
        ("2030-07-31T09:00:00Z[UTC]", BERLIN, "2030-07-31T09:00:00Z"),
        ("2030-07-31T09:00:00[GMT+2]", None, "2030-07-31T07:00:00Z"),
        ("2030-07-31T09:00:00@Etc/GMT+2", None, "2030-07-31T11:00:00Z"),
        ("0001-01-01", None, "0001-01-01T00:00:00Z"),
        ("9999-12-31T23:59:59.999Z", None, "9999-12-31T23:59:59.999Z"),
    ],
)
def test_instant_is_parsed_and_formatted(text, zone, expected):
    assert format_instant(parse_instant_ms(text, zone)) == expected


@pytest.mark.parametrize(
    ("value", "ms"),
    [
        ("PT1.5H", 5_400_000),
        (" p1w ", 168 * HOUR_MS),
        ("P1DT1H1M1,5S", 25 * HOUR_MS + 61_500),
        ("P0.5D", 12 * HOUR_MS),
        ("PT0S", 0),
        ("PT0.0001S", 1),
        (0.007, 7),
        (1e-9, 1),
        (30, 30_000),
        (timedelta(days=1), 24 * HOUR_MS),
    ],
)
def test_duration_is_converted_to_milliseconds(value, ms):
    assert to_milliseconds(value) == ms


@pytest.mark.parametrize("value", ["P1M", "P1Y", "30", -1, True, None, float("nan"), 10**400, timedelta(-1)])
def test_invalid_duration_is_rejected(value):
    with pytest.raises(InvalidValue, match="expected"):
        to_milliseconds(value)


def test_days_and_months_follow_the_calendar():
    noon = parse_instant_ms("2030-03-30T12:00", BERLIN)
    assert add_duration(noon, "P1D", BERLIN) - noon == 23 * HOUR_MS
    assert add_duration(noon, "PT24H", BERLIN) - noon == add_duration(noon, "P1D") - noon == 24 * HOUR_MS
    assert format_instant(add_duration(parse_instant_ms("2030-01-31"), "P1MT1H")) == "2030-02-28T01:00:00Z"


INVALID_VALUES = {
    "date": ["soon", "2030-02-30", "2030-01-01+02:00", "10000-01-01", "9999-12-31T23:00-05:00", "1893456000", 5, {}],
    "duration": ["", "P", "PT", "P1DT", "P1H", "-PT1S", "PT-1S", "P1.5M", "P1001Y", "PT" + "9" * 5000 + "S", 5, []],
    "cycle": ["PT1H", "R0/PT1H", "R/PT0S", "R-1/PT1H", "R/P1D/2030-01-01", "0 0 30 2 *", "0 0 */31 2 1#2", True],
}
INVALID_VALUES["cycle"] += [
    "* * * *",
    "@reboot",
    "R/2030-01-02/2030-01-01",
    "61 * * * *",
    "0 0 L/2,1/0 * *",
    "0 0 * * 1L/2",
    "0 0 * * 1#2/2",
    "0 0 * * ²L",
]
INVALID_VALUES["date"] += ["2030-01-01T09:00[Mars/Base]", "2030-01-01T09:00@", "2030-01-01T09:00[Europe/Berlin"]
INVALID_ZONES = ["Mars/Base", "", "Europe", "../x", "a\0", "\ud800", "x" * 5000, 1, []]


@pytest.mark.parametrize(
    "fields",
    [{field: value} for field, values in INVALID_VALUES.items() for value in values]
    + [{"duration": "PT1H", "zone": zone} for zone in INVALID_ZONES]
    + [{}, {"date": "2030-01-01", "duration": "PT1H"}, {"date": "0001-01-01", "zone": BERLIN}],
)
def test_invalid_schedule_is_rejected(fields):
    with pytest.raises(InvalidValue, match="expected"):
        parse_schedule(**fields)


def test_date_and_duration_fire_once():
    for schedule, due_ms in (
        (parse_schedule(date="1970-01-01"), 0),
        (parse_schedule(duration="PT1H"), START_MS + HOUR_MS),
    ):
        assert schedule.count == 1
        assert schedule.get_first_slot(START_MS) == Slot(due_ms, START_MS, 1, 0)
        assert schedule.advance(schedule.get_first_slot(START_MS), START_MS + 99 * HOUR_MS, 0) == (True, None)


def test_cycles_do_not_drift():
    assert list_due_times(parse_schedule(cycle="R3/P1M"), "2030-01-31", 9) == [
        "02-28T00:00",
        "03-31T00:00",
        "04-30T00:00",
    ]
    daily = parse_schedule(cycle="r/p1d", zone=BERLIN)
    assert list_due_times(daily, "2030-03-30T01:30Z", 2) == ["03-31T01:30", "04-01T00:30"]


@pytest.mark.parametrize(
    ("line", "armed", "expected"),
    [
        ("30 2 * * *", "2030-03-30T12:00Z", ["03-31T01:00", "04-01T00:30"]),
        ("30 2 * * *", "2030-10-26T12:00Z", ["10-27T00:30", "10-28T01:30"]),
        ("30 2 * * *", "2030-10-27T01:10Z", ["10-28T01:30"]),
        ("*/30 2 * * *", "2030-03-30T12:00Z", ["03-31T01:00", "04-01T00:00"]),
        ("*/30 * * * *", "2030-03-31T00:00Z", ["03-31T00:30", "03-31T01:00", "03-31T01:30"]),
        ("30 * * * *", "2030-10-27T00:00Z", ["10-27T00:30", "10-27T01:30", "10-27T02:30"]),
        ("30 0-23 * * *", "2030-10-27T00:00Z", ["10-27T00:30", "10-27T01:30", "10-27T02:30"]),
        ("30 * * * *", "2030-03-31T00:00Z", ["03-31T00:30", "03-31T01:30"]),
        ("0 * 27 10 *", "2030-10-27T00:00Z", ["10-27T01:00", "10-27T02:00"]),
        ("0 * 27 10 *", "2030-01-01T00:00Z", ["10-26T22:00", "10-26T23:00", "10-27T00:00", "10-27T01:00"]),
        ("0 0/30 * * * ?", "2030-10-27T00:10Z", ["10-27T00:30", "10-27T01:00", "10-27T01:30"]),
        ("15 30 2 * * ?", "2030-10-26T12:00Z", ["10-27T00:30", "10-28T01:30"]),
        ("15 30 2 * * ?", "2030-03-30T12:00Z", ["03-31T01:00", "04-01T00:30"]),
        ("0 9 * * mon-fri", "2030-01-04T08:00Z", ["01-07T08:00"]),
    ],
)
def test_cron_due_times(line, armed, expected):
    assert list_due_times(parse_schedule(cycle=line, zone=BERLIN), armed, len(expected)) == expected


@pytest.mark.parametrize(
    ("cycle", "armed", "expected"),
    [
        ("R3/2030-01-05T09:00Z/P1D", "2030-01-01", ["01-05T09:00", "01-06T09:00", "01-07T09:00"]),
        ("R3/2030-01-05T09:00Z/P1D", "2030-01-06T09:00Z", ["01-06T09:00", "01-07T09:00"]),
        ("R3/2030-01-05T09:00Z/P1D", "2030-01-06T09:01Z", ["01-07T09:00"]),
        ("R2/2030-03-30T09:00+01:00[Europe/Berlin]/P1D", "2030-01-01", ["03-30T08:00", "03-31T07:00"]),
        ("R2/2030-03-30T09:00@America/Port-au-Prince/PT1H", "2030-01-01", ["03-30T13:00", "03-30T14:00"]),
        ("R2/2030-03-01T00:00+02:00/P1M", "2030-01-01", ["02-28T22:00", "03-31T22:00"]),
        ("R2/2030-01-05T09:00Z/2030-01-05T11:00Z", "2030-01-01", ["01-05T09:00", "01-05T11:00"]),
    ],
)
def test_cycle_with_start_time_keeps_its_phase(cycle, armed, expected):
    assert list_due_times(parse_schedule(cycle=cycle), armed, 9) == expected


@pytest.mark.parametrize(
    ("duration", "offset_hours"),
    [("-PT1H", -1), ("PT-1H-30M", -1.5), ("-P1DT1H", -25), ("P1DT-1H", 23), ("-P0.5D", -12), ("-P1M", -31 * 24)],
)
def test_computed_duration_may_be_negative(duration, offset_hours):
    assert (
        parse_schedule(duration=duration, allow_negative=True).get_first_slot(START_MS).due_ms
        == START_MS + offset_hours * HOUR_MS
    )


@pytest.mark.parametrize(("delay_ms", "limit", "expected"), [(500, 0, True), (60_000, 0, False), (60_000, 1, True)])
def test_catch_up_limit_of_zero_skips_a_single_missed_occurrence(delay_ms, limit, expected):
    schedule = parse_schedule(cycle="R/PT1H")
    fires, next_slot = schedule.advance(schedule.get_first_slot(START_MS), START_MS + HOUR_MS + delay_ms, limit)
    assert (fires, next_slot.due_ms) == (expected, START_MS + 2 * HOUR_MS)


@pytest.mark.parametrize("cycle", ["R/PT1H", "0 * * * *"])
@pytest.mark.parametrize("limit", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("overdue", [1, 2, 3, 4, 9])
def test_catch_up_limit_applies_per_outage(cycle, limit, overdue):
    schedule = parse_schedule(cycle=cycle)
    slot = schedule.get_first_slot(START_MS)
    for outage in (1, 2):
        now_ms = START_MS + outage * overdue * HOUR_MS
        fired, slot = run_catch_up(schedule, slot, now_ms, limit)
        assert fired == (overdue if limit is None or overdue == 1 else min(overdue, limit))
        assert (slot.due_ms, slot.behind) == (now_ms + HOUR_MS, 0)


def test_skipped_occurrences_count_towards_the_repeat_limit():
    schedule = parse_schedule(cycle="R5/PT1H")
    assert run_catch_up(schedule, schedule.get_first_slot(START_MS), START_MS + 3 * HOUR_MS, 1) == (
        1,
        Slot(START_MS + 4 * HOUR_MS, START_MS, 4),
    )
    assert run_catch_up(schedule, schedule.get_first_slot(START_MS), START_MS + 5 * HOUR_MS, 2) == (2, None)


@pytest.mark.parametrize(
    ("cycle", "expected"),
    [
        ("R/PT0.001S", "9000-01-01T00:00:00.001Z"),
        ("R/P1M", "9000-02-01T00:00:00Z"),
        ("* * * * *", "9000-01-01T00:01:00Z"),
    ],
)
def test_long_outage_is_skipped_without_iterating(cycle, expected):
    schedule = parse_schedule(cycle=cycle, zone=BERLIN)
    fires, slot = schedule.advance(schedule.get_first_slot(START_MS), parse_instant_ms("9000-01-01"), 1)
    assert (fires, format_instant(slot.due_ms)) == (True, expected)


def test_early_firing_advances_one_occurrence():
    for cycle in ("R/PT1H", "0 * * * *"):
        schedule = parse_schedule(cycle=cycle)
        assert schedule.advance(schedule.get_first_slot(START_MS), START_MS, 0) == (
            True,
            Slot(START_MS + 2 * HOUR_MS, START_MS, 2),
        )


@pytest.mark.parametrize("cycle", ["R/P1Y", "R/PT9000H", "0 0 1 1 *"])
def test_no_occurrence_after_year_9999(cycle):
    schedule = parse_schedule(cycle=cycle)
    last = schedule.get_first_slot(parse_instant_ms("9998-06-01"))
    assert schedule.advance(last, last.due_ms, 1) == (True, None)
    with pytest.raises(InvalidValue, match="9999"):
        schedule.get_first_slot(last.due_ms)


def test_plain_timers_load_no_calendar_library():
    script = (
        "import sys; from towpath._util.time import parse_schedule; parse_schedule(duration='P1D').get_first_slot(0);"
        "print('whenever' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("cycle", "threshold_ms"),
    [("R/PT5S", 2_000), ("R/PT1M", 15_000), ("R1/PT1M", 15_000), ("R/PT1H", 30_000), ("0 9 * * *", 30_000)],
)
def test_without_catch_up_an_occurrence_fires_until_the_misfire_threshold(cycle, threshold_ms):
    schedule = parse_schedule(cycle=cycle)
    slot = schedule.get_first_slot(START_MS)
    assert schedule.advance(slot, slot.due_ms + threshold_ms, 0)[0]
    assert not schedule.advance(slot, slot.due_ms + threshold_ms + 1, 0)[0]
