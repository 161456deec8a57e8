"""Routes that deliver external events: messages, signals, and the callbacks and webhooks of WAIT nodes."""

from hashlib import blake2b
from typing import Any

from litestar import Controller, post
from litestar.openapi.spec import OpenAPIMediaType, Operation, RequestBody, Schema
from litestar.params import FromQuery, JSONBody
from msgspec import Struct

from towpath._util.values import encode_json
from towpath.app.app import App
from towpath.model.base import Identifier, Record
from towpath.nodes.activities.wait import parse_wait_token
from towpath.server.api.base import API_PATH, ApiRequest, Cursor, Duration, InjectedApp, Limit, PathSegment, get_or_head
from towpath.services.messaging.router import Sent
from towpath.services.outbox.signing import InvalidSignature
from towpath.storage.listings import KeptMessage, Page
from towpath.storage.message_ids import DuplicateMessage

SIGNATURE_HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


class Signal(Record, frozen=True, kw_only=True):
    name: Identifier
    payload: Any = None


class InstanceMessage(Signal, frozen=True, kw_only=True):
    id: Identifier | None = None


class Message(InstanceMessage, frozen=True, kw_only=True):
    key: str | int | None = None
    ttl: Duration | None = None


class Signalled(Struct):
    started_ids: tuple[str, ...]


class MessageController(Controller):
    path = API_PATH
    tags = ("mail",)

    @post("/messages", status_code=200)
    async def send_message(self, app: InjectedApp, data: JSONBody[Message]) -> Sent:
        """Deliver a message to the oldest matching subscription, else to its start events, else buffer it for `ttl`."""
        return await app.send(data.name, key=data.key, payload=data.payload, id=data.id, ttl=data.ttl)

    @post("/instances/{id:str}/messages", status_code=200)
    async def send_to_instance(self, app: InjectedApp, id: PathSegment, data: JSONBody[InstanceMessage]) -> Sent:
        """Deliver a message to this instance only, regardless of correlation keys."""
        return await app.run(id).send(data.name, data.payload, id=data.id)

    @get_or_head("/messages")
    async def list_kept_messages(
        self, app: InjectedApp, limit: Limit = 100, cursor: Cursor = None, expired: FromQuery[bool] = False
    ) -> Page[KeptMessage]:
        """List the buffered messages, which matched no subscription, newest first."""
        return await app.kept_messages(expired=expired, limit=limit, cursor=cursor)

    @post("/signals", status_code=200)
    async def send_signal(self, app: InjectedApp, data: JSONBody[Signal]) -> Signalled:
        """Broadcast a signal to all open subscriptions and SIGNAL start events."""
        return Signalled(await app.signal(data.name, data.payload))


class Resolution(Record, frozen=True, kw_only=True):
    payload: Any = None
    id: Identifier | None = None


class Receipt(Struct):
    """The result of a callback. `applied` is false for a repeated delivery."""

    applied: bool


class _WebhookOperation(Operation):
    def to_schema(self) -> dict[str, Any]:
        self.request_body = RequestBody({"application/json": OpenAPIMediaType(Schema())})
        self.security = [{name: [] for name in SIGNATURE_HEADERS}]
        return super().to_schema()


class WaitController(Controller):
    path = API_PATH
    tags = ("waits",)

    @post("/waits/{token:str}/resolve", status_code=200)
    async def resolve_wait(self, app: InjectedApp, token: PathSegment, data: JSONBody[Resolution]) -> Receipt:
        """Resolve a WAIT. A repeated `id` is applied only once."""
        return await _resolve_wait(app, token, data.payload, data.id)

    @post("/waits/{token:str}/expire", status_code=204)
    async def expire_wait(self, app: InjectedApp, token: PathSegment) -> None:
        """Apply the `onTimeout` of a WAIT now."""
        await app.expire_external_wait(token)

    @post("/webhooks/{token:str}", status_code=200, operation_class=_WebhookOperation)
    async def receive_webhook(self, app: InjectedApp, request: ApiRequest, token: PathSegment) -> Receipt:
        """Resolve a WAIT with the body as its payload. The request needs a Standard Webhooks signature."""
        headers = {name: request.headers.get(name, "") for name in SIGNATURE_HEADERS}
        if not all(headers.values()):  # This is checked first, so that an unsigned body is never read.
            raise InvalidSignature(f"a webhook needs the headers {', '.join(headers)}")
        content = await request.read_value_body()
        delivery_id = await app.session().secrets.verify_inbound(content, headers)
        payload = await request.parse_document(content) if content else None
        if _is_outbox_event(payload, delivery_id):
            raise InvalidSignature("the body is an event from Towpath's own outbox, which cannot resolve a WAIT")
        # A sender can post one event to several WAITs, and its IDs can collide with message IDs.
        delivery_digest = blake2b(encode_json((parse_wait_token(token), delivery_id)), digest_size=16).hexdigest()
        return await _resolve_wait(app, token, payload, f"webhook:{delivery_digest}")


def _is_outbox_event(payload: Any, delivery_id: str) -> bool:
    """Detect a replayed outbox event. It can hold a WAIT's token, and both directions can share one secret."""
    return (
        isinstance(payload, dict)
        and payload.keys() == {"id", "type", "timestamp", "data"}
        and payload["id"] == delivery_id
        and isinstance(payload["data"], dict)
        and "instanceID" in payload["data"]
    )


async def _resolve_wait(app: App, token: str, payload: Any, id: str | None) -> Receipt:
    try:
        await app.resume_from_external(token, payload, id=id)
    except DuplicateMessage:
        return Receipt(applied=False)
    return Receipt(applied=True)
