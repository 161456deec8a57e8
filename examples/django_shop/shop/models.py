from django.db import models


class Order(models.Model):
    quantity = models.PositiveIntegerField()
    status = models.CharField(max_length=10, default="placed")
