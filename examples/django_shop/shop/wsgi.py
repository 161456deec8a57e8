"""With --preload this runs once, before gunicorn forks. Each child then opens connections of its own."""

import os
from pathlib import Path

from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
application = get_wsgi_application()

from shop.workflows import app  # noqa: E402  Models can be imported only now.

app.sync.deploy(Path(__file__).parent.parent / "order.yaml")
