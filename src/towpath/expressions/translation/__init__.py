"""Translates FEEL and JUEL to JSONLogic. An expression keeps its meaning or is rejected.

Even a plain path may be translated with a guard, so use `variable_path` to test whether a rule only reads a variable.
"""

from towpath.expressions.translation.errors import Untranslatable
from towpath.expressions.translation.feel import translate_feel
from towpath.expressions.translation.juel import translate_juel
from towpath.expressions.translation.values import variable_path

__all__ = ["Untranslatable", "translate_feel", "translate_juel", "variable_path"]
