"""Progress bars for calls that turn out to be long."""

import logging
from collections.abc import Iterable

from tqdm import tqdm

DELAY = 3.0  # seconds


def if_slow[Item](items: Iterable[Item], what: str) -> Iterable[Item]:
    """Show a bar once a loop has taken a few seconds, unless ``scvi.settings.verbosity`` asks for quiet."""
    is_quiet = not logging.getLogger("scvi").isEnabledFor(logging.INFO)
    return items if is_quiet else tqdm(items, what, delay=DELAY, leave=False)
