"""The filters of `towpath list`."""

from contextlib import closing

import towpath as tp
from tests.support.flows import build_sequence


def test_list_and_count_with_each_filter(towpath):
    with closing(tp.App("towpath.db", work=False).sync) as app:
        app.deploy("order.json")
        version = app.deploy(build_sequence()).version
        app.start("order", id="order-1", labels={"customer": "a=b, c", "tier": 1})
        app.start("flow", id="ended", labels={"tier": 1}, requester="ann")
    cases = [
        (["--label", "customer=a=b, c", "--label", "tier=1"], {"order-1"}),
        (["--requester", "ann"], {"ended"}),
        (["--node", "late"], {"order-1"}),
        (["--definition-version", version], {"ended"}),
        (["--id-prefix", "order-"], {"order-1"}),
        (["--created-after", "2999-01-01"], set()),
        (["--created-before", "2999-01-01"], {"order-1", "ended"}),
        (["--ended-after", "2020-01-01T00:00Z"], {"ended"}),
        (["--ended-before", "2999-01-01"], {"ended"}),
    ]
    for arguments, expected in cases:
        assert {item["id"] for item in towpath("list", "--json", *arguments).json["items"]} == expected, arguments
        assert towpath("list", "--count", *arguments).out == f"{len(expected)}\n"
    assert towpath("list", "--count", "--json").json == {"count": 2}
    assert "name=value" in towpath("list", "--label", "tier").err
    assert "--parent takes no" in towpath("list", "--parent", "order-1", "--count").err
