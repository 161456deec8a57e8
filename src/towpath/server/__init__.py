"""The HTTP API and the console.

Rules for route handlers:

- A route requires the role admin unless `access.py` lists it. Handlers do not check permissions themselves.
- `request.auth` is the caller. Pass any actor and groups from the request through `Caller.resolve_actor`, because
  only a holder of the access token may act under another name.
- Start every link with `request.mount_prefix`, and encode each ID in it with `encode_path_segment`.
- A GET must have no side effects. Forms have no CSRF token: the middleware rejects all other cross-site requests.
- The content security policy allows resources from this origin only, and no inline script or style.
- A response that stays open must end when `request.shutdown_event` is set.
"""
