"""Labels on the command line."""


def test_labels_are_set_and_shown(towpath):
    towpath("deploy", "order.json")
    started = towpath("start", "order", "--id", "a", "--label", "query=x=1", "--label", "order=007", "--json")
    assert started.json["labels"] == {"order": "007", "query": "x=1"}
    assert towpath("label", "a", "customer=[red]X", "--remove", "order").out == "customer=[red]X\nquery=x=1\n"
    report = towpath("show", "a").out
    assert "Labels" in report and "labels set, order removed, customer=[red]X" in report
    rejected = towpath("label", "a", "customer")
    assert rejected.status == 1 and "name=value" in rejected.err
