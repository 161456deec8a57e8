"""The access token, the browser sessions of its holders, and the responses to requests that are rejected early."""

import hmac
import os
import re
import secrets
from html import escape
from typing import Self
from urllib.parse import parse_qs

from litestar import Response
from litestar.datastructures import Cookie
from litestar.exceptions import MethodNotAllowedException, NotAuthorizedException
from litestar.response import Redirect

from towpath._util.errors import InvalidValue
from towpath.app.app import App
from towpath.server.problems import build_problem, build_problem_response
from towpath.server.requests import ServerRequest
from towpath.storage import login_sessions
from towpath.storage.database import write_with_retry

TOKEN_VARIABLE = "TOWPATH_TOKEN"
SESSION_LIFETIME_S = 12 * 3600
_VALID_TOKEN = re.compile(r"[!-~]{16,}")
LOGIN_PATH = "/login"
LOGOUT_PATH = "/logout"
_CHALLENGE_HEADERS = {"www-authenticate": "Bearer"}
_MAX_FORM_BYTES = 4096

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><link rel="icon" href="data:,"><title>{0}</title>
<main><h1>{0}</h1><p>{1}</p>{2}</main></html>
"""
_LOGIN_FORM = """<form method="post" action="{}"><input autocomplete="username" value="towpath" hidden>
<label>Token <input name="token" type="password" autocomplete="current-password" required autofocus></label>
<button>Sign in</button></form>"""


class AccessToken:
    """The bearer token. It is also the key that signs session cookies."""

    def __init__(self, text: str, is_generated: bool = False) -> None:
        if not (isinstance(text, str) and _VALID_TOKEN.fullmatch(text)):
            raise InvalidValue(
                f"the token (${TOKEN_VARIABLE}) must be at least 16 ASCII characters with no spaces; "
                "`openssl rand -hex 32` generates one"
            )
        self.text, self.is_generated = text, is_generated

    @classmethod
    def resolve(cls, text: str | None, *, is_required: bool) -> Self | None:
        """Use `text`, else the environment variable, else a generated token if `is_required`."""
        if text is None:
            text = os.environ.get(TOKEN_VARIABLE) or None
        if text is not None:
            return cls(text)
        return cls(secrets.token_urlsafe(32), is_generated=True) if is_required else None

    def matches(self, text: str) -> bool:
        return _compare_in_constant_time(text, self.text)

    def compute_mac(self, text: str) -> str:
        return hmac.new(self.text.encode(), text.encode(errors="replace"), "sha256").hexdigest()

    def verify_mac(self, text: str, mac: str) -> bool:
        return _compare_in_constant_time(mac, self.compute_mac(text))


def _compare_in_constant_time(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode())


class LoginSessions:
    """Sessions are stored in the database, so that a logout applies to every server process."""

    def __init__(self, app: App, token: AccessToken) -> None:
        self._app, self.token = app, token
        # Browsers share cookies among a host's ports, so each token has a cookie name of its own.
        self._cookie_name = f"towpath_{token.compute_mac('cookie name')[:8]}"

    async def create_session(self, request: ServerRequest) -> Cookie:
        database, session_id = self._app.session().database, secrets.token_hex(32)
        key, now_ms = self._compute_key(session_id), database.now_ms()
        expires_ms = now_ms + SESSION_LIFETIME_S * 1000
        await write_with_retry(database, lambda: login_sessions.insert_session(key, now_ms, expires_ms))
        # The signature lets the server reject a forged cookie without a query.
        return self._build_cookie(request, f"{session_id}.{self.token.compute_mac(session_id)}", SESSION_LIFETIME_S)

    async def has_session(self, request: ServerRequest) -> bool:
        if (key := self._read_key(request)) is None:
            return False
        database = self._app.session().database
        return await database.read(login_sessions.is_session_active(key, database.now_ms()))

    async def delete_session(self, request: ServerRequest) -> None:
        if await self.has_session(request) and (key := self._read_key(request)):
            await write_with_retry(self._app.session().database, lambda: login_sessions.delete_session(key))

    def build_expired_cookie(self, request: ServerRequest) -> Cookie:
        return self._build_cookie(request, "", 0)

    def _read_key(self, request: ServerRequest) -> str | None:
        session_id, _, mac = request.cookies.get(self._cookie_name, "").partition(".")
        return self._compute_key(session_id) if mac and self.token.verify_mac(session_id, mac) else None

    def _compute_key(self, session_id: str) -> str:
        """Hash `session_id` for storage, so that no cookie can be built from the contents of the database."""
        return self.token.compute_mac(f"session key {session_id}")

    def _build_cookie(self, request: ServerRequest, value: str, max_age_s: int) -> Cookie:
        path, secure = request.mount_prefix or "/", request.scope.get("scheme") == "https"
        return Cookie(self._cookie_name, path, value, max_age_s, secure=secure, httponly=True, samesite="lax")


async def log_in(request: ServerRequest, sessions: LoginSessions | None, query: bytes) -> Response[str]:
    form = await request.read_body(_MAX_FORM_BYTES) if request.method == "POST" else query
    token = parse_qs(form.decode("latin-1")).get("token", [""])[0].strip()
    if not (sessions and sessions.token.matches(token)):
        return require_login(request, sessions is not None, "That is not this server's token." if token else "")
    # The new cookie replaces the old one, whose session could otherwise never be logged out.
    await sessions.delete_session(request)
    return build_redirect(request, "/", await sessions.create_session(request))


async def log_out(request: ServerRequest, sessions: LoginSessions) -> Redirect:
    if request.method != "POST":
        raise MethodNotAllowedException("logout requires POST", headers={"allow": "POST"})
    await sessions.delete_session(request)
    return build_redirect(request, LOGIN_PATH, sessions.build_expired_cookie(request))


def build_redirect(request: ServerRequest, path: str, *cookies: Cookie) -> Redirect:
    return Redirect(request.mount_prefix + path, status_code=303, cookies=cookies)


def require_login(request: ServerRequest, has_token: bool, reason: str = "") -> Response[str]:
    """Return the login page for a browser. For any other client, raise `NotAuthorizedException`."""
    if not _accepts_html(request):
        hint = "send the header `Authorization: Bearer TOKEN`" if has_token else "sign in to the application first"
        raise NotAuthorizedException(reason or hint, headers=_CHALLENGE_HEADERS)
    hint = "Open the login link that the server printed, or enter its token." if has_token else "Sign in first."
    form = _LOGIN_FORM.format(escape(request.mount_prefix + LOGIN_PATH)) if has_token else ""
    page = _PAGE.format("Sign in to Towpath", reason or hint, form)
    return Response(page, status_code=401, headers=_CHALLENGE_HEADERS, media_type="text/html")


def build_error_response(request: ServerRequest, error: Exception) -> Response[str] | Response[bytes]:
    """Return an HTML page for a browser, and problem+json for any other client."""
    if not _accepts_html(request):
        return build_problem_response(request, error)
    problem, headers = build_problem(error)
    link = f'<p><a href="{escape(request.mount_prefix)}/inbox">Go to your inbox</a></p>'
    page = _PAGE.format(problem.title, escape(f"{problem.detail[:1].upper()}{problem.detail[1:]}."), link)
    return Response(page, status_code=problem.status, headers=headers, media_type="text/html")


def _accepts_html(request: ServerRequest) -> bool:
    return "text/html" in request.headers.get("accept", "")
