"""Reads and writes definitions as JSON, YAML and BPMN."""
