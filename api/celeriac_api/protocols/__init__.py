"""Other servers' protocols, as translations onto the same jobs."""

from celeriac_api.protocols import kserve, torchserve
from celeriac_api.protocols.v2 import infer, metadata

ROUTERS = (infer.router, kserve.router, torchserve.router, metadata.router)
