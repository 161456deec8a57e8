"""The expression languages."""
