"""JSONLogic, compiled to closures. Conditions, guards, `set` effects and computed fields all use it."""

from towpath.expressions.jsonlogic.coercion import is_truthy
from towpath.expressions.jsonlogic.compiler import ConditionEvaluator, JsonLogicEvaluator, Rule, compile_rule
from towpath.expressions.jsonlogic.rules import check_truth_tests, create_portable_rule
from towpath.expressions.jsonlogic.terms import EvaluationError, InvalidRule
from towpath.expressions.jsonlogic.variables import ABSENT, get_at_path

__all__ = [
    "ABSENT",
    "ConditionEvaluator",
    "EvaluationError",
    "InvalidRule",
    "JsonLogicEvaluator",
    "Rule",
    "check_truth_tests",
    "compile_rule",
    "create_portable_rule",
    "get_at_path",
    "is_truthy",
]
