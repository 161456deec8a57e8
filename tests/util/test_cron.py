import random
from datetime import datetime
from itertools import islice

import pytest
from cronsim import CronSim, CronSimError

from towpath._util.errors import InvalidValue
from towpath._util.time.cron import CronExpression, convert_quartz_weekdays

NEW_YEAR = datetime(2030, 1, 1)  # A Tuesday.


def iterate_matches(text, after=NEW_YEAR):
    expression = CronExpression(text)
    while after := expression.find_next_match(after):
        yield after


@pytest.mark.parametrize(
    ("text", "expected_dates"),
    [
        ("0 0 9 1-7 * MON", "01-07 02-04 03-04"),
        ("0 9 1-2 * MON", "01-01 01-02 01-07"),
        ("0 0 9 * * SAT-SUN", "01-05 01-06 01-12"),
        ("0 9 * * fri-mon", "01-04 01-05 01-06 01-07 01-11"),
        ("0 0 9 ? * 1", "01-07 01-14"),
        ("0 0 9 ? * 7-1", "01-06 01-07 01-13"),
        ("0 0 9 ? * */2", "01-02 01-04 01-06 01-07"),
        ("0 0 9 L-3 * ?", "01-28 02-25"),
        ("0 0 9 LW 3,8 ?", "03-29 08-30"),
        ("0 0 9 1W 6,9 ?", "06-03 09-02"),
        ("0 0 9 15W,31W 3,6 ?", "03-15 03-29 06-14"),
        ("0 0 9 ? * THUL", "01-31 02-28"),
        ("0 0 9 ? * 5#2", "01-11 02-08"),
        ("0 0 9 ? * FRI#5", "03-29 05-31"),
        ("0 0 9 2 NOV-FEB ?", "01-02 02-02 11-02 12-02"),
        ("@daily", "01-02 01-03"),
        ("@weekly", "01-06 01-13"),
        ("@Monthly", "02-01 03-01"),
    ],
)
def test_day_fields_select_expected_dates(text, expected_dates):
    expected = expected_dates.split()
    assert [f"{match:%m-%d}" for match in islice(iterate_matches(text), len(expected))] == expected


def test_seconds_and_years():
    assert [f"{match:%T}" for match in islice(iterate_matches("10/25 * * * * ?"), 3)] == [
        "00:00:10",
        "00:00:35",
        "00:01:10",
    ]
    assert [*iterate_matches("0 0 0 1 1 ? 2029,2031,2150")] == [datetime(2031, 1, 1), datetime(2150, 1, 1)]
    assert next(iterate_matches("0 0 0 29 2 SUN", datetime(2088, 3, 1))) == datetime(2128, 2, 29)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("60 * * * * *", "second must be from 0 to 59"),
        ("0 0 0 32W * ?", "day of month"),
        ("0 0 0 ? * MON#6", "day of week"),
        ("0 0 0 8-14 * MON#1", "never occurs"),
        ("0 0 9 ? * 2 2030", "weekdays as names"),
        ("0 0 0 1 1 ? * *", "5 to 7 fields"),
    ],
)
def test_invalid_expression_is_rejected_with_reason(text, reason):
    with pytest.raises(InvalidValue, match=reason):
        CronExpression(text)


@pytest.mark.parametrize(
    ("quartz", "expected"),
    [
        ("1", "SUN"),
        ("2-4,7", "MON,TUE,WED,SAT"),
        ("7-2", "SAT,SUN,MON"),
        ("*/3", "SUN,WED,SAT"),
        ("6L", "FRIL"),
        ("6#3", "FRI#3"),
        ("L", "SAT"),
        ("mon/2", "MON,WED,FRI"),
    ],
)
def test_quartz_weekdays_are_converted_to_names(quartz, expected):
    assert convert_quartz_weekdays(quartz) == expected


def test_five_fields_agree_with_cronsim():
    choices = [
        "* 0 */20 5/25 10-40/15 1,59",
        "* 0 23 */5 9-17 3-3/2",
        "* */10 1 31 L LW L,15 L/2 1-7 29/1",
        "* 2 */5 JAN-MAR dec 3/4",
        "* */2 0 7 1/2 SUN/3 MON-FRI 5-7 0-7/3 5L 7L 1#2 SUN#5,3 *,1",
    ]
    generator = random.Random(1)
    for _ in range(500):
        text = " ".join(generator.choice(field.split()) for field in choices)
        try:
            expected = [*islice(CronSim(text, NEW_YEAR), 8)]
        except CronSimError:
            expected = []
        if expected:
            assert [*islice(iterate_matches(text), 8)] == expected, text
        else:
            with pytest.raises(InvalidValue, match="never occurs"):
                CronExpression(text)
