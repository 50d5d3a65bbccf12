"""A model's example inputs as requests, and the warm-up that runs them."""

import math
from typing import Any

from celeriac import _values as values
from celeriac._manifest import Manifest
from celeriac.errors import ConfigError
from celeriac_workers.replica.metered import Metered, run_to_end
from celeriac_workers.replica.outcomes import describe
from celeriac_workers.runtimes.base import Failure, Request

# A generator's steps are all alike, so a long answer to an example would only delay its start.
_GENERATOR_WARM_UP_S = 1.0


def example_request(label: str, input: Any, manifest: Manifest) -> Request:
    """It has a size, as a job does, so that the time of its prompt can be priced."""
    return Request(label, input, dict(manifest.params), size=len(values.encode(input)))


def warm_up(engine: Metered, manifest: Manifest) -> None:
    """Run the examples, then the first again: that run is warm, and gives the first ETAs."""
    inputs = [values.decode(values.encode(it)) for it in manifest.examples] or engine.examples
    requests = [example_request(f"example {n}", it, manifest) for n, it in enumerate(inputs, 1)]
    limit_s = _GENERATOR_WARM_UP_S if engine.continuous else math.inf
    for batch in (requests, requests[:1]):
        for result in run_to_end(engine, batch, limit_s):
            if isinstance(result, Failure):
                raise ConfigError(f"warm-up failed on {result.id}: {describe(result.error)}")
