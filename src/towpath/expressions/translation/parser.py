"""A precedence-climbing parser, with a subclass for each language."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from towpath._util.text import abbreviate
from towpath.expressions.translation import tokens
from towpath.expressions.translation.errors import (
    MAX_DEPTH,
    Untranslatable,
    create_limit_error,
    create_syntax_error,
    create_unsupported_error,
)

ORDERINGS = ("<", "<=", ">", ">=")
_VARIADIC_OPERATORS = ("and", "or", "+", "*")
_UNARY = 9
_FEEL_ARITHMETIC = 5

_UNSUPPORTED_CONSTRUCTS = {
    "{": "a context or map literal '{...}'",
    "**": "the power operator '**'",
    "instance": "'instance of'",
    "instanceof": "'instanceof'",
    "some": "'some ... satisfies'",
    "every": "'every ... satisfies'",
    "for": "'for ... return'",
    "function": "a function definition",
    "->": "a lambda '->'",
    "+=": "the operator '+='",
    "..": "a range that does not directly follow 'in'",
    ":": "a named argument or a function's prefix ':'",
}
_SUGGESTED_OPERATORS = {"==": "=", "=": "==", "&&": "and", "||": "or"}


class Node:
    """An operator with its operands. `value` is a literal, a name, a key of a path, or a range's two orderings."""

    def __init__(self, operator: str, *operands: Node, value: Any = None) -> None:
        self.operator, self.value, self.depth = operator, value, 0
        self.operands: list[Node] = []
        for operand in operands:
            self.add(operand)

    def add(self, operand: Node) -> Node:
        self.operands.append(operand)
        self.depth = _check_depth(max(self.depth, operand.depth + 1))
        return self


def _check_depth(depth: int) -> int:
    if depth > MAX_DEPTH:
        raise create_limit_error(f"{MAX_DEPTH} levels")
    return depth


class Parser:
    lexicon: ClassVar[tokens.Lexicon]
    precedence: ClassVar[Mapping[str, int]]

    def __init__(self, text: str, position: int = 0) -> None:
        self.stream = tokens.tokenize(text, position, self.lexicon)
        self.token = next(self.stream)
        self.depth = 0

    def parse_until(self, closing: str) -> Node:
        """Parse a whole expression, and read no token after `closing`."""
        tree = self.parse_expression()
        if self.token.kind != closing:
            raise self.create_token_error()
        return tree

    def consume(self, *kinds: str) -> tokens.Token:
        if kinds and self.token.kind not in kinds:
            raise self.create_token_error()
        consumed, self.token = self.token, next(self.stream)
        return consumed

    def accept(self, kind: str) -> bool:
        return self.token.kind == kind and bool(self.consume())

    def create_token_error(self) -> Untranslatable:
        kind, _, text, position = self.token
        if kind in _UNSUPPORTED_CONSTRUCTS:
            return create_unsupported_error(_UNSUPPORTED_CONSTRUCTS[kind])
        if kind in _SUGGESTED_OPERATORS and kind not in self.precedence:
            return create_unsupported_error(
                f"'{kind}', which is no operator of this language,", f"write '{_SUGGESTED_OPERATORS[kind]}'"
            )
        return create_syntax_error("an unexpected end" if kind == "end" else f"unexpected {abbreviate(text)}", position)

    def parse_expression(self, min_precedence: int = 1) -> Node:
        self.depth = _check_depth(self.depth + 1)
        left = self.parse_prefix()
        while (precedence_level := self.precedence.get(self.token.kind, 0)) >= min_precedence:
            left = self.parse_infix(self.consume().kind, left, precedence_level)
        self.depth -= 1
        return left

    def parse_infix(self, operator: str, left: Node, precedence_level: int) -> Node:
        right = self.parse_expression(precedence_level + 1)
        return (
            left.add(right)
            if operator == left.operator and operator in _VARIADIC_OPERATORS
            else Node(operator, left, right)
        )

    def parse_prefix(self) -> Node:
        if self.token.kind in ("-", "not", "empty"):
            operator, operand = self.consume().kind, self.parse_expression(_UNARY)
            if operator == "-" and operand.operator == "literal" and type(operand.value) in (int, float):
                return Node("literal", value=-operand.value)
            return Node("negate" if operator == "-" else operator, operand)
        node = self.parse_primary()
        while True:
            if self.accept("."):
                node = self.parse_name_or_call("method", "step", node)
            elif self.is_at_index():
                self.consume()
                node = Node("step", node, value=self.parse_index(self.parse_expression()))
                self.consume("]")
            else:
                return node

    def parse_primary(self) -> Node:
        if self.token.kind == "literal":
            return Node("literal", value=self.consume().value)
        if self.accept("("):
            return self.parse_followed_by(")")
        return self.parse_name_or_call("call", "name")

    def parse_followed_by(self, kind: str, min_precedence: int = 1) -> Node:
        node = self.parse_expression(min_precedence)
        self.consume(kind)
        return node

    def parse_name_or_call(self, if_called: str, otherwise: str, *base: Node) -> Node:
        name = self.parse_name()
        if self.accept("("):
            return Node(if_called, *base, *self.parse_list(self.parse_expression, ")"), value=name)
        return Node(otherwise, *base, value=name)

    def parse_name(self) -> str:
        return str(self.consume("name").value)

    def parse_list(self, item: Callable[[], Node], closing: str) -> list[Node]:
        return [] if self.accept(closing) else self.parse_remaining_items(item(), item, closing)

    def parse_remaining_items(self, first: Node, item: Callable[[], Node], closing: str) -> list[Node]:
        items = [first]
        while self.consume(",", closing).kind == ",":
            items.append(item())
        return items

    def is_at_index(self) -> bool:
        return self.token.kind == "["

    def parse_index(self, node: Node) -> int | str:
        raise NotImplementedError


class JuelParser(Parser):
    lexicon = tokens.JUEL
    precedence: ClassVar = (
        {"?": 1, "or": 2, "and": 3, "==": 4, "!=": 4}
        | dict.fromkeys(ORDERINGS, 5)
        | {"+": 6, "-": 6, "*": 7, "/": 7, "%": 7}
    )

    def parse_infix(self, operator: str, left: Node, precedence_level: int) -> Node:
        if operator == "?":
            return Node("if", left, self.parse_followed_by(":"), self.parse_expression())
        return super().parse_infix(operator, left, precedence_level)

    def parse_index(self, node: Node) -> int | str:
        return get_constant_key(node)


def get_constant_key(node: Node) -> int | str:
    if isinstance(node.value, int | str) and node.operator == "literal" and not isinstance(node.value, bool):
        return node.value
    raise create_unsupported_error("a computed index or key")


class FeelParser(Parser):
    lexicon = tokens.FEEL
    precedence: ClassVar = (
        {"or": 1, "and": 2}
        | dict.fromkeys(("=", "!=", "in", "between", *ORDERINGS), 3)
        | {"+": _FEEL_ARITHMETIC, "-": _FEEL_ARITHMETIC, "*": 6, "/": 6}
    )
    range_depth = 0
    """The depth at which a range's end is being read, where `[` closes the range."""

    def parse_infix(self, operator: str, left: Node, precedence_level: int) -> Node:
        if operator == "in":
            node = Node("in", left, *self.parse_tests())
        elif operator == "between":
            low = self.parse_followed_by("and", _FEEL_ARITHMETIC)
            node = Node("in", left, Node("range", low, self.parse_bound(), value=(">=", "<=")))
        else:
            node = super().parse_infix(operator, left, precedence_level)
        if self.precedence.get(self.token.kind) == precedence_level == self.precedence["="]:
            raise create_unsupported_error("a chain of comparisons", "join them with 'and', or add parentheses")
        return node

    def parse_primary(self) -> Node:
        if self.accept("if"):
            return Node("if", self.parse_followed_by("then"), self.parse_followed_by("else"), self.parse_expression())
        if self.accept("["):
            return Node("list", *self.parse_list(self.parse_expression, "]"))
        if self.accept("@"):
            return Node("temporal", value=self.consume("literal").value)
        return super().parse_primary()

    def parse_name(self) -> str:
        words = [super().parse_name()]
        while self.token.kind == "name":
            words.append(super().parse_name())
        name = " ".join(words)
        if len(words) > 1 and self.token.kind != "(":
            raise create_unsupported_error(f"the name {abbreviate(name)}, which has spaces,", "put it in backticks")
        return name

    def parse_bound(self) -> Node:
        return self.parse_expression(_FEEL_ARITHMETIC)

    def parse_tests(self) -> list[Node]:
        """Parse what follows `in`: one unary test, or several in parentheses."""
        if not self.accept("("):
            return [self.parse_test()]
        self.depth = _check_depth(self.depth + 1)
        first = self.parse_test()
        if self.token.kind == ".." and first.operator not in ("range", "bound"):
            tests = [self.parse_range(">", first)]
        else:
            tests = self.parse_remaining_items(first, self.parse_test, ")")
        self.depth -= 1
        return tests

    def parse_test(self) -> Node:
        if self.token.kind in ORDERINGS:
            ordering = self.consume().kind
            return Node("bound", self.parse_bound(), value=ordering)
        if self.token.kind == "(":
            return Node("any", *self.parse_tests())
        if self.accept("]"):
            return self.parse_range(">", self.parse_bound())
        if not self.accept("["):
            return self.parse_bound()
        if self.accept("]"):
            return Node("list")
        first = self.parse_expression()
        if self.token.kind == "..":
            return self.parse_range(">=", first)
        return Node("list", *self.parse_remaining_items(first, self.parse_expression, "]"))

    def parse_range(self, above: str, low: Node) -> Node:
        self.consume("..")
        outer, self.range_depth = self.range_depth, self.depth + 1
        high = self.parse_bound()
        self.range_depth = outer
        return Node("range", low, high, value=(above, "<=" if self.consume("]", ")", "[").kind == "]" else "<"))

    def is_at_index(self) -> bool:
        return super().is_at_index() and not 0 < self.range_depth <= self.depth

    def parse_index(self, node: Node) -> int | str:
        if node.operator == "literal" and type(node.value) is int and node.value > 0:
            return node.value - 1
        raise create_unsupported_error("a filter, or an index that is no constant from 1 up,")
