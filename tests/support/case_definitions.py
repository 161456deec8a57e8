"""The definitions in the project's case files."""

import json
from pathlib import Path

_CASES_DIRECTORY = Path(__file__).parents[1] / "cases"


def load_case_definitions():
    """Return every well-formed definition document, whether its graph is valid or not."""
    files = [file for file in sorted(_CASES_DIRECTORY.rglob("*.json")) if not file.name.startswith("INVALID_DOCUMENT")]
    documents = [json.loads(file.read_text("utf-8")) for file in files]
    definitions = [definition for document in documents for definition in document.get("definitions", [document])]
    assert definitions, f"{_CASES_DIRECTORY} has no definitions"
    return [definition for definition in definitions if isinstance(definition, dict)]
