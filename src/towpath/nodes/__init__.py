"""The built-in node handlers, one for each node type."""
