"""Celeriac's Python interface. Names that are not exported here are private."""

from celeriac.errors import CeleriacError, InvalidInput
from celeriac.model import Model

__all__ = ["CeleriacError", "InvalidInput", "Model"]
