"""Celeriac's Python interface. Names that are not exported here are private."""

from celeriac.errors import CeleriacError, InvalidInput, JobFailed
from celeriac.model import Model

__all__ = ["CeleriacError", "InvalidInput", "JobFailed", "Model"]
