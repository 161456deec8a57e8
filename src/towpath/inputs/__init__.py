"""The start variables of a definition: their JSON Schema, and the conversion and validation of a start's values."""
