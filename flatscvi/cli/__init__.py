"""The ``flatscvi`` command."""

from flatscvi.cli._main import main

__all__ = ["main"]
