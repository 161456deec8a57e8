"""The tokenizer, and the lexicon of each language."""

import re
from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any, NamedTuple

from towpath._util.text import abbreviate
from towpath.expressions.translation.errors import MAX_CHARS, create_limit_error, create_syntax_error

_MAX_NUMERAL_CHARS = 100
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


class Token(NamedTuple):
    kind: str
    """`literal`, `name`, `end`, or the symbol or keyword in its canonical form."""
    value: Any
    text: str
    position: int


class Lexicon(NamedTuple):
    pattern: re.Pattern[str]
    keywords: frozenset[str]
    synonyms: Mapping[str, str]
    escapes: Mapping[str, str]


def _compile_pattern(**groups: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in groups.items()), re.DOTALL)


_QUOTES = {"\\": "\\", '"': '"', "'": "'"}

FEEL = Lexicon(
    _compile_pattern(
        space=r"\s++|//[^\n]*+|/\*.*?\*/",
        number=r"[0-9]++(?:\.[0-9]++)?|\.[0-9]++",
        string=r'"(?:[^"\\]|\\.)*+"',
        quoted=r"`[^`]*+`",
        word=r"(?:date and time|get or else|years and months duration)(?=\s*+\()|[^\W\d]\w*+",
        symbol=r"\.\.|\*\*|/\*|[<>!=]=|&&|\|\||[-+*/<>=()\[\]{},.:@]",
    ),
    frozenset({"and", "or", "if", "then", "else", "in", "between", "instance", "some", "every", "for", "function"}),
    {},
    {**_QUOTES, "n": "\n", "r": "\r", "t": "\t"},
)
JUEL = Lexicon(
    _compile_pattern(
        space=r"\s++",
        number=r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?",
        string=r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""",
        word=r"(?:[^\W\d]|\$)[\w$]*+",
        symbol=r"[<>!=]=|&&|\|\||->|\+=|[-+*/%<>=!?:()\[\]{},.]",
    ),
    frozenset({"and", "or", "not", "empty", "instanceof"}),
    {"&&": "and", "||": "or", "!": "not", "div": "/", "mod": "%"}
    | {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    _QUOTES,
)


def tokenize(text: str, position: int, lexicon: Lexicon) -> Iterator[Token]:
    """Yield tokens lazily, because in a template the closing brace is followed by plain text."""
    if len(text) > MAX_CHARS:
        raise create_limit_error(f"{MAX_CHARS:,} characters")
    while position < len(text):
        match = lexicon.pattern.match(text, position)
        if not match:
            character = text[position]
            raise create_syntax_error(f"unexpected or unclosed {abbreviate(character)}", position)
        if match.lastgroup != "space":
            yield Token(*_classify_token(match, lexicon), match[0], position)
        position = match.end()
    while True:
        yield Token("end", None, "", position)


def _classify_token(match: re.Match[str], lexicon: Lexicon) -> tuple[str, Any]:
    text = match[0]
    match match.lastgroup:
        case "number":
            if len(text) > _MAX_NUMERAL_CHARS or not isfinite(float(text)):
                raise create_syntax_error("a number that is too large or too long", match.start())
            return "literal", int(text) if text.isdigit() else float(text)
        case "string":
            return "literal", _unescape(text[1:-1], match.start() + 1, lexicon)
        case "quoted":
            return "name", text[1:-1]
    if text in _CONSTANTS:
        return "literal", _CONSTANTS[text]
    if match.lastgroup == "symbol" or text in lexicon.keywords or text in lexicon.synonyms:
        return lexicon.synonyms.get(text, text), None
    return "name", text


def _unescape(text: str, position: int, lexicon: Lexicon) -> str:
    def replace(match: re.Match[str]) -> str:
        if lexicon is FEEL and len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in lexicon.escapes:
            raise create_syntax_error(f"the unknown escape {abbreviate(match[0])}", position + match.start())
        return lexicon.escapes[match[1]]

    try:  # Two escapes may be the halves of one character.
        return _ESCAPE.sub(replace, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError:
        raise create_syntax_error("text with half of a surrogate pair", position) from None
