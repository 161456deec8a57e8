"""For `towpath worker shop.worker:app`."""

import os

import django

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
django.setup()

from shop.workflows import app as app  # noqa: E402  Models can be imported only now.
