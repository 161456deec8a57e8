"""The text, JSON forms and operations that the command line and the server share."""
