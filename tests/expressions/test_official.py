import json

from tests.support.shared_data import require_shared_data
from towpath.expressions.jsonlogic import JsonLogicEvaluator


def test_every_official_case():
    path = require_shared_data("jsonlogic-official/tests.json")
    cases = [case for case in json.loads(path.read_bytes()) if isinstance(case, list)]
    assert len(cases) == 277
    for rule, data, expected in cases:
        # As text, so that true is not 1 and 2.0 is not 2.
        assert json.dumps(JsonLogicEvaluator().evaluate(rule, data)) == json.dumps(expected), (rule, data)
