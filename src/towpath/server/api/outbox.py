"""Routes that inspect the outbox, and resend or discard its events."""

from typing import Annotated

from litestar import Controller, post
from litestar.params import JSONBody, QueryParameter
from msgspec import Struct

from towpath.model.base import Identifier, Record
from towpath.server.api.base import API_PATH, Cursor, IdentifierFilter, InjectedApp, Limit, get_or_head
from towpath.storage.listings import Page
from towpath.storage.outbox import ReceiverStatus, UndeliveredEvent


class Resending(Record, frozen=True, kw_only=True):
    receiver: Identifier | None = None
    id: Identifier | None = None


class Discarding(Record, frozen=True, kw_only=True):
    receiver: Identifier
    id: Identifier | None = None


class Count(Struct):
    count: int


class OutboxController(Controller):
    path = f"{API_PATH}/outbox"
    tags = ("mail",)

    @get_or_head("/events")
    async def list_events(
        self,
        app: InjectedApp,
        limit: Limit = 100,
        cursor: Cursor = None,
        receiver: IdentifierFilter = None,
        given_up: Annotated[bool, QueryParameter(name="givenUp")] = False,
    ) -> Page[UndeliveredEvent]:
        """List undelivered events, oldest first. With `givenUp`, list only dead-lettered events."""
        return await app.outbox.events(receiver, given_up=given_up, limit=limit, cursor=cursor)

    @get_or_head("/receivers")
    async def list_receivers(self, app: InjectedApp) -> Page[ReceiverStatus]:
        """List the registered receivers, on one page."""
        return Page(await app.outbox.receivers())

    @post("/resend", status_code=200)
    async def resend_events(self, app: InjectedApp, data: JSONBody[Resending]) -> Count:
        """Schedule failed events for immediate delivery."""
        return Count(await app.outbox.resend(data.receiver, id=data.id))

    @post("/discard", status_code=200)
    async def discard_events(self, app: InjectedApp, data: JSONBody[Discarding]) -> Count:
        """Delete a receiver's dead-lettered events."""
        return Count(await app.outbox.discard(data.receiver, id=data.id))
