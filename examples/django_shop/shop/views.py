from django.db import connection, transaction
from django.db.models import Sum
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_GET, require_POST

from shop.models import Order
from shop.workflows import app

STOCK = 10


@require_POST
@transaction.atomic
def create_order(request, quantity):
    order = Order.objects.create(quantity=quantity)
    run = app.sync.start("order", {"order_id": order.id}, id=f"order-{order.id}", transaction=connection)
    if Order.objects.aggregate(sold=Sum("quantity"))["sold"] > STOCK:
        transaction.set_rollback(True)  # The order and its workflow are rolled back together.
        return JsonResponse({"detail": "out of stock"}, status=409)
    return JsonResponse({"id": order.id, "queued": run.queued}, status=201)


@require_POST
@transaction.atomic
def pay_order(request, id):
    if not Order.objects.filter(id=id, status="placed").update(status="paid"):
        return JsonResponse({"detail": "no such unpaid order"}, status=404)
    return JsonResponse({"outcome": app.sync.send("paid", key=id, transaction=connection).outcome})


@require_GET
def get_order(request, id):
    return JsonResponse({"status": get_object_or_404(Order, id=id).status})


urlpatterns = [
    path("buy/<int:quantity>", create_order),
    path("orders/<int:id>/pay", pay_order),
    path("orders/<int:id>", get_order),
]
