"""Stock scVI with its defaults: the reference for held-out ELBO."""

from common import cached
from speed_workers import train

CASES = [("semrau", None), ("celegans", None), ("celegans", "batch"), ("malaria", None), ("lung", None)]


def stock(name: str, batch_key: str | None = None) -> dict:
    """Return stock scVI's held-out ELBO on a real set, and its seconds of training. Lung takes 20 minutes, once."""
    return cached(f"stock_{name}_{batch_key}", lambda: train("stock", name, batch_key))
