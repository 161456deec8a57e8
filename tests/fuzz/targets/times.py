"""Dates, durations and cycles. An input has four lines: the timer's field, its text, a zone, and when it is armed."""

import contextlib
import zoneinfo

from tests.fuzz.mutations import NUMERALS, mutate_words
from towpath._util.errors import InvalidValue
from towpath._util.time import add_duration, format_instant, parse_instant_ms, parse_schedule, to_milliseconds
from towpath._util.time.instants import LAST_MS

TIMERS = {
    "date": ["2030-01-31", "2030-03-31T02:30", "20300131T090000,5+01:00", "0001-01-01T00:00Z", "9999-12-31 23:59:59"],
    "duration": ["PT30S", "P1Y2M3W4DT5H6M7.5S", "P0.5D", "P1000Y", "PT0S"],
    "cycle": ["R/PT1H", "R3/P1D", "R/P1M", "R/PT0.001S", "0 9 * * MON-FRI", "*/15 1-3 L * *", "0 0 29 2 5#5"],
}
TIMERS["cycle"] += ["R3/2030-03-30T02:30[Europe/Berlin]/P1D", "*/20 0 * L-2,15W * FRI-MON", "0 0 9 ? * FRIL 2031"]
ZONES = ["UTC", "Europe/Berlin", "Australia/Lord_Howe", "Pacific/Apia", "Africa/Monrovia", "America/St_Johns"]
INSTANTS = [
    *("2030-03-31T00:30:00Z", "2030-10-27T00:30:00Z", "2011-12-29T09:00:00Z", "1972-01-06T12:00:00Z"),
    *("2030-01-31T09:00:00Z", "1970-01-01T00:00:00Z", "9999-12-30T23:00:00Z"),
]
WORDS = [*NUMERALS[:-1], *"*,/-#LWRPTZ:+. 0", "LW", "5L", "JAN", "SUN", "31", "59", "9999", "9" * 18, "../", "\0"]
ALL_ZONES = sorted(zoneinfo.available_timezones())
OUTAGES_MS = [0, 1, 3_600_000, 0, 0, 40 * 86_400_000, 0, 10**14]


def generate_seeds():
    timers = [(field, text) for field, texts in TIMERS.items() for text in texts]
    for index, timer in enumerate(timers * 3):
        yield "\n".join([*timer, ZONES[index % len(ZONES)], INSTANTS[index % len(INSTANTS)]]).encode()


def mutate(rng, data, donor):
    field, text, zone, armed = data.decode().split("\n")
    other = donor.decode().split("\n")
    match rng.randrange(6):
        case 0:
            zone = rng.choice([rng.choice(ALL_ZONES), other[2], mutate_words(rng, zone, other[2], WORDS)])
        case 1:
            armed = rng.choice([other[3], mutate_words(rng, armed, other[3], WORDS)])
        case _:
            text = mutate_words(rng, text, other[1], WORDS)
    return "\n".join([field, text, zone, armed]).encode()


def check_input(data):
    field, text, zone, armed, *_ = [*data.decode(errors="surrogateescape").split("\n"), "", "", ""]
    if field not in TIMERS:
        return False
    with contextlib.suppress(InvalidValue):
        assert to_milliseconds(text) >= 0
    try:
        now_ms = parse_instant_ms(armed, zone)
        schedule = parse_schedule(**{field: text}, zone=zone)
        slot = schedule.get_first_slot(now_ms)
    except InvalidValue:
        return False
    assert field == "date" or slot.due_ms >= now_ms
    assert field != "duration" or slot.due_ms == add_duration(now_ms, text, zone)
    for outage_ms in OUTAGES_MS:
        assert parse_instant_ms(format_instant(slot.due_ms)) == slot.due_ms
        assert slot.index <= (schedule.count or slot.index)
        now_ms = min(slot.due_ms + outage_ms, LAST_MS)
        _, next_slot = schedule.advance(slot, now_ms, max_catch_up_fires=1)
        if next_slot is None:
            break
        assert next_slot.due_ms > now_ms and next_slot.index > slot.index, (slot, next_slot)
        slot = next_slot
    return True
