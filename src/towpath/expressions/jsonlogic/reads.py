"""Finds the variables that a rule requires, and those whose presence its result proves."""

from typing import Any, NamedTuple

from towpath.expressions.jsonlogic.rules import LOOP_OPERATORS, is_null_test, split_operation

type _Paths = frozenset[str]
_NO_PATHS: _Paths = frozenset()


class RuleReads(NamedTuple):
    required: _Paths = _NO_PATHS
    """The paths that are read without a default, and that no test within the rule guards."""
    present_if_true: _Paths = _NO_PATHS
    present_if_false: _Paths = _NO_PATHS


_NO_READS = RuleReads()


def analyze_reads(rule: Any) -> RuleReads:
    """Return the reads of `rule`, which must compile. A computed path is unknown, and is omitted."""
    operator, arguments = split_operation(rule)
    if not arguments:
        return _NO_READS
    if operator == "var" and isinstance(path := arguments[0], str):
        paths = frozenset([path] if path else [])
        if len(arguments) == 1:
            return RuleReads(paths, paths)
        return RuleReads(analyze_reads(arguments[1]).required, _NO_PATHS if arguments[1] else paths)
    if operator == "missing":
        names = arguments[0] if isinstance(arguments[0], list) else arguments
        return RuleReads(present_if_false=frozenset(name for name in names if isinstance(name, str)))
    if operator in ("!", "!!", "require", "log"):
        reads = analyze_reads(arguments[0])
        return _negate(reads) if operator == "!" else reads
    if operator in ("and", "or"):
        return _analyze_short_circuit(arguments, is_or=operator == "or")
    if operator in ("if", "?:"):
        return _analyze_choice(arguments)
    for index, argument in enumerate(arguments[:2]):
        match split_operation(argument):
            case "var", [str(path)] | [str(path), None] if is_null_test(operator, arguments, index):
                reads = RuleReads(present_if_true=frozenset([path]))
                return reads if operator in ("!=", "!==") else _negate(reads)
    if operator in LOOP_OPERATORS:
        del arguments[1]  # The body reads the item, not the variables.
    return RuleReads(_NO_PATHS.union(*(analyze_reads(argument).required for argument in arguments)))


def find_read_variables(rule: Any) -> frozenset[str] | None:
    """Return the names of all the variables that `rule`, which must compile, can read. None means any variable."""
    names, pending = set[str](), [rule]
    while pending:
        operator, arguments = split_operation(pending.pop())
        paths: list[Any] = []
        if operator == "var":
            paths = arguments[:1] or [""]
        elif operator in ("missing", "missing_some"):
            paths = arguments[1:] if operator == "missing_some" else arguments
            paths = paths[0] if paths and isinstance(paths[0], list) else paths
        elif operator in LOOP_OPERATORS:
            del arguments[1]  # The body reads the item, not the variables.
        if not all(path and isinstance(path, str) for path in paths):
            return None
        names.update(path.partition(".")[0] for path in paths)
        pending += arguments
    return frozenset(names)


def _negate(reads: RuleReads) -> RuleReads:
    return RuleReads(reads.required, reads.present_if_false, reads.present_if_true)


def _list_unguarded(reads: RuleReads, present: set[str]) -> list[str]:
    return [path for path in reads.required if path not in present and not any(_is_nested(path, p) for p in present)]


def _is_nested(path: str, guard: str) -> bool:
    return path.startswith(f"{guard}.") or guard.startswith(f"{path}.")


def _analyze_short_circuit(arguments: list[Any], *, is_or: bool) -> RuleReads:
    required, present, exits = set[str](), set[str](), list[_Paths]()
    for argument in arguments:
        reads = _negate(analyze_reads(argument)) if is_or else analyze_reads(argument)
        required.update(_list_unguarded(reads, present))
        exits.append(reads.present_if_false)
        present |= reads.present_if_true
    reads = RuleReads(frozenset(required), frozenset(present), frozenset.intersection(*exits))
    return _negate(reads) if is_or else reads


def _analyze_choice(arguments: list[Any]) -> RuleReads:
    required, present = set[str](), set[str]()
    for index in range(0, len(arguments), 2):
        test = analyze_reads(arguments[index])
        required.update(_list_unguarded(test, present))
        if index + 1 < len(arguments):
            required.update(_list_unguarded(analyze_reads(arguments[index + 1]), present | test.present_if_true))
        present |= test.present_if_false
    return RuleReads(frozenset(required))
