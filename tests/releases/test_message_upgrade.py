"""Messages that release 0.1.0 buffered get the lifetime and the start queue of later releases."""

from tests.releases.write import DAY_MS, WRITTEN_MS, create_app
from tests.support.rows import Rows
from towpath.storage.subscription_keys import build_message_subscription_key


async def test_keyed_message_of_one_day_is_retained_and_queued_behind_live_start_key(stored_url):
    rows = Rows(stored_url)
    rows("INSERT INTO tp.start_keys VALUES (?)", f"{build_message_subscription_key('order', '1')} shop")
    for key, stored_key, ttl_ms in [("1", b'"1"', DAY_MS), ("2", b'"2"', DAY_MS + 1), (None, b"null", DAY_MS)]:
        rows(
            "INSERT INTO tp.messages (address, name, accepted_ms, expires_ms, moves, key, payload)"
            " VALUES (?, 'order', ?, ?, 0, ?, ?)",
            *(build_message_subscription_key("order", key), WRITTEN_MS, WRITTEN_MS + ttl_ms, stored_key, b"null"),
        )
    async with create_app(stored_url, lambda: WRITTEN_MS):
        messages = rows("SELECT uid, retained FROM tp.messages WHERE name = 'order' ORDER BY seq")
    assert [retained for _, retained in messages] == [1, 0, 0]
    assert rows("SELECT uid, definition_id FROM tp.buffered_starts") == [(messages[0][0], "shop")]
