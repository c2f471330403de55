"""Ships journals to the service: from a thread of the training process, or for `trainwarden sync`."""

from trainwarden.shipper.sink import Shipper
from trainwarden.shipper.urls import clean_url

__all__ = ["Shipper", "clean_url"]
