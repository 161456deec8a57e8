from pathlib import Path

import pytest

import towpath as tp
from tests.support.rows import Rows


@pytest.fixture
def release():
    return Path(__file__).parent / "0.1.0"


async def test_receivers_of_release_0_1_0_keep_their_secret(stored_url):
    rows, secret = Rows(stored_url), tp.OutboxSigner.new_secret()
    rows("INSERT INTO tp.secrets VALUES ('outbox', ?)", secret)
    rows("INSERT INTO tp.receivers VALUES ('crm', 'a', 'http', 0), ('crm', 'b', 'http', 0), ('erp', '*', 'http', 0)")
    async with tp.App(stored_url, work=False) as app:
        assert await app.outbox.secrets("crm") == await app.outbox.secrets("erp") == [secret]
        assert await app.outbox.secrets(inbound=True) != [secret]
