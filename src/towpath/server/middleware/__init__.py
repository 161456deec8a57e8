"""The middleware that runs before routing: authentication, authorization, login and body draining."""
