"""Import and export of BPMN 2.0 files."""
