"""The browser sessions of the console."""

from towpath.storage.database import Procedure, query


def insert_session(key: str, now_ms: int, expires_ms: int) -> Procedure[None]:
    yield query("delete_expired_login_sessions", now_ms=now_ms)
    yield query("insert_login_session", key=key, expires_ms=expires_ms)


def is_session_active(key: str, now_ms: int) -> Procedure[bool]:
    return bool((yield query("find_login_session", key=key, now_ms=now_ms)))


def delete_session(key: str) -> Procedure[None]:
    yield query("delete_login_session", key=key)
