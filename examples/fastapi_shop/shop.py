"""One process serves requests and runs the workflows."""

import os
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, PositiveInt
from sqlalchemy import func, select, update
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import towpath as tp

STOCK = 10
SHOP_DB = os.environ.get("SHOP_DB", "shop.db")

engine = create_async_engine(f"sqlite+aiosqlite:///{SHOP_DB}", connect_args={"timeout": 30})
sessions = async_sessionmaker(engine)
app = tp.App(SHOP_DB)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    quantity: Mapped[int]
    status: Mapped[str] = mapped_column(default="placed")


class OrderContext(BaseModel):
    order_id: PositiveInt


@app.task
async def ship(order_id: PositiveInt) -> None:
    async with sessions.begin() as session:
        await session.execute(update(Order).filter_by(id=order_id).values(status="shipped"))


@asynccontextmanager
async def lifespan(_: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with app:
        await app.deploy(Path(__file__).with_name("order.yaml"))
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/buy/{quantity}", status_code=201)
async def create_order(quantity: PositiveInt):
    async with sessions.begin() as session:
        session.add(order := Order(quantity=quantity))
        await session.flush()
        run = await app.start("order", OrderContext(order_id=order.id), id=f"order-{order.id}", transaction=session)
        if await session.scalar(select(func.sum(Order.quantity))) > STOCK:
            raise HTTPException(409, "out of stock")  # The order and its workflow are rolled back together.
        return {"id": order.id, "queued": run.queued}


@api.post("/orders/{id}/pay")
async def pay_order(id: int):
    async with sessions.begin() as session:
        changed = await session.execute(update(Order).filter_by(id=id, status="placed").values(status="paid"))
        if not changed.rowcount:
            raise HTTPException(404, "no such unpaid order")
        return {"outcome": (await app.send("paid", key=id, transaction=session)).outcome}


@api.get("/orders/{id}")
async def get_order(id: int):
    async with sessions() as session:
        if order := await session.get(Order, id):
            return {"status": order.status}
    raise HTTPException(404, "no such order")


@api.get("/orders/{id}/workflow")
async def get_workflow(id: int) -> tp.WorkflowInstance:
    try:
        return await app.run(f"order-{id}").instance()
    except tp.NotFound:
        raise HTTPException(404, "no such workflow") from None


@api.get("/workflows")
async def list_workflows(cursor: str | None = None) -> tp.Page[tp.InstanceSummary]:
    try:
        return await app.instances(cursor=cursor)
    except tp.InvalidValue as error:
        raise HTTPException(422, str(error)) from None
