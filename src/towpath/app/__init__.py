"""`App`, its handles and sub-APIs, and the session that connects them to the services."""
