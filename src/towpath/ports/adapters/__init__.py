"""Built-in implementations of the ports."""
