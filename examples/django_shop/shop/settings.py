import os

SHOP_DB = os.path.abspath(os.environ.get("SHOP_DB", "shop.db"))

ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": SHOP_DB,
        # A transaction that reads first and writes later fails if a worker has written in between.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 30},
    }
}
