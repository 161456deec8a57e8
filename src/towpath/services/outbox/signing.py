"""Signatures that follow the Standard Webhooks specification, and the stored secrets that create them."""

import base64
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Self

from standardwebhooks import Webhook, WebhookVerificationError

from towpath._util.errors import InvalidValue, TowpathError
from towpath.storage import outbox
from towpath.storage.database import Database, write_with_retry

SECRET_VARIABLE = "TOWPATH_OUTBOX_SECRET"
INBOUND_SECRET_VARIABLE = "TOWPATH_INBOUND_SECRET"
_PREFIX = "whsec_"
_MIN_KEY_BYTES = 24
# These are the keys of rows in the table of secrets.
_DEFAULT_KEY, _DEFAULT_OWNER_KEY, _INBOUND_KEY, _RECEIVER_KEY_PREFIX = "outbox", "outbox owner", "inbound", "receiver "


class InvalidSignature(TowpathError):
    """A request is unsigned, signed with another secret, altered, or has a timestamp that is off by over 5 minutes."""


class OutboxSigner:
    """Signs with all of `secrets` and verifies with any of them, so that a secret can be rotated without downtime.

    Raises:
        InvalidValue: No secret is given, or one is not `whsec_` followed by at least 24 bytes in base64.
    """

    def __init__(self, *secrets: str) -> None:
        if not secrets:
            raise InvalidValue("a signer needs a secret; OutboxSigner.new_secret() makes one")
        self._keys = [_decode_secret(secret, number) for number, secret in enumerate(secrets, 1)]

    def __repr__(self) -> str:
        return f"OutboxSigner(<{len(self._keys)} hidden>)"

    @staticmethod
    def new_secret() -> str:
        """Return a random secret."""
        return _encode_secret(os.urandom(32))

    @classmethod
    def from_environment(cls, variable: str = SECRET_VARIABLE) -> Self | None:
        """Return a signer for the comma- or space-separated secrets in `variable`, or None if it is empty."""
        secrets = os.environ.get(variable, "").replace(",", " ").split()
        try:
            return cls(*secrets) if secrets else None
        except InvalidValue as error:
            raise InvalidValue(f"${variable}: {error}") from None

    def reveal(self) -> list[str]:
        """Return the secrets as text, to share with a receiver."""
        return [_encode_secret(key) for key in self._keys]

    def sign(self, id: str, body: bytes, at: datetime | None = None) -> dict[str, str]:
        """Return the three `webhook-*` headers of the message `id` with `body`, sent at `at` (by default now)."""
        at = (at or datetime.now(UTC)).astimezone(UTC)
        return {
            "webhook-id": id,
            "webhook-timestamp": str(int(at.timestamp())),
            "webhook-signature": " ".join(Webhook(key).sign(id, at, body) for key in self._keys),
        }

    def verify(self, body: bytes, headers: Mapping[str, str]) -> str:
        """Verify a request's raw `body` and `headers`, and return its `webhook-id`, which identifies a duplicate.

        Raises:
            InvalidSignature: No secret of this signer verifies the request.
        """
        lowercase_headers = {name.lower(): value for name, value in headers.items()}
        for key in self._keys:
            try:
                Webhook(key).verify(body, lowercase_headers, json_parse=False)
                return lowercase_headers["webhook-id"]
            except WebhookVerificationError as error:
                reason = str(error).lower()
            except ValueError:
                reason = "malformed headers"
        raise InvalidSignature(f"the webhook's signature is not valid: {reason}")


def check_signer(signer: object, parameter_name: str) -> OutboxSigner | None:
    if not isinstance(signer, OutboxSigner | None):
        raise InvalidValue(f"{parameter_name} must be an OutboxSigner, such as OutboxSigner(secret)")
    return signer


def _encode_secret(key: bytes) -> str:
    return _PREFIX + base64.b64encode(key).decode()


def _decode_secret(secret: str, number: int) -> bytes:
    try:
        text = secret.removeprefix(_PREFIX).rstrip("=")
        key = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except AttributeError, TypeError, ValueError:
        key = b""
    if len(key) < _MIN_KEY_BYTES:
        raise InvalidValue(
            f"secret {number} must be {_PREFIX} and at least {_MIN_KEY_BYTES} random bytes in base64; "
            "`towpath secret --new` makes one"
        )
    return key


class SecretStore:
    """Chooses the signing secret of each receiver and of inbound webhooks.

    Whoever verifies with a secret can also sign with it, so by default no two parties share one. The default secret can
    be distributed before any receiver exists, and belongs to the first receiver that has no signer of its own.
    """

    def __init__(self, database: Database, outbox_signer: OutboxSigner | None, inbound_signer: OutboxSigner | None):
        self._database, self._outbox_signer, self._inbound_signer = database, outbox_signer, inbound_signer
        self._secrets: dict[str, str] = {}

    async def get_default_signer(self) -> OutboxSigner:
        return self._outbox_signer or OutboxSigner(await self._get_or_insert(_DEFAULT_KEY, OutboxSigner.new_secret()))

    async def get_inbound_signer(self) -> OutboxSigner:
        return self._inbound_signer or OutboxSigner(await self._get_or_insert(_INBOUND_KEY, OutboxSigner.new_secret()))

    async def get_receiver_signer(self, receiver_name: str) -> OutboxSigner:
        owns_default = await self._get_or_insert(_DEFAULT_OWNER_KEY, receiver_name) == receiver_name
        if owns_default or self._outbox_signer:
            return await self.get_default_signer()
        return OutboxSigner(await self._get_or_insert(_RECEIVER_KEY_PREFIX + receiver_name, OutboxSigner.new_secret()))

    async def verify_inbound(self, body: bytes, headers: Mapping[str, str]) -> str:
        """Return the `webhook-id`. The default secret is accepted only until a receiver holds it."""
        try:
            return (await self.get_inbound_signer()).verify(body, headers)
        except InvalidSignature:
            has_owner = await self._database.read(outbox.has_secret(_DEFAULT_OWNER_KEY))
            if has_owner or self._inbound_signer:
                raise
        return (await self.get_default_signer()).verify(body, headers)

    async def find_only_url_receiver(self) -> str | None:
        registrations = await self._database.read(outbox.list_registrations())
        names = sorted({registration.name for registration in registrations if registration.kind == "http"})
        if len(names) > 1 and not self._outbox_signer:
            raise InvalidValue(f"each receiver has its own secret; name one of {', '.join(map(repr, names))}")
        return names[0] if len(names) == 1 else None

    async def _get_or_insert(self, key: str, candidate: str) -> str:
        if key not in self._secrets:
            self._secrets[key] = await write_with_retry(
                self._database, lambda: outbox.get_or_insert_secret(key, candidate)
            )
        return self._secrets[key]
