from django.conf import settings
from django.db import close_old_connections

import towpath as tp
from shop.models import Order

app = tp.App(settings.SHOP_DB)


@app.task
def ship(order_id: int) -> None:
    close_old_connections()  # Django does this for each request, but a job runs outside a request.
    Order.objects.filter(id=order_id).update(status="shipped")
