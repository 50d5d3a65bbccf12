"""A model's example inputs as requests, and the warm-up that runs them."""

import math
from collections.abc import Sequence
from typing import Any

from celeriac import _values as values
from celeriac._manifest import Manifest
from celeriac.errors import ConfigError
from celeriac_workers.replica.metered import Metered, run_to_end
from celeriac_workers.replica.outcomes import describe
from celeriac_workers.runtimes.base import Failure, Request

# A generator's steps are all alike, so a long answer to an example would only delay its start.
_GENERATOR_WARM_UP_S = 1.0


def example_inputs(manifest: Manifest, built_in: Sequence[Any]) -> dict[str, Any]:
    """The manifest's examples, or else the runtime's, by what a message should call them."""
    inputs = [values.decode(values.encode(it)) for it in manifest.examples] or built_in
    return {f"example {n}": input for n, input in enumerate(inputs, 1)}


def example_request(label: str, input: Any, manifest: Manifest) -> Request:
    """It has a size, as a job does, so that the time of its prompt can be priced."""
    return Request(label, input, dict(manifest.params), size=len(values.encode(input)))


def warm_up(engine: Metered, manifest: Manifest) -> None:
    """Run the examples, then the first again: that run is warm, and gives the first ETAs."""
    inputs = example_inputs(manifest, engine.examples)
    requests = [example_request(label, input, manifest) for label, input in inputs.items()]
    limit_s = _GENERATOR_WARM_UP_S if engine.continuous else math.inf
    for batch in (requests, requests[:1]):
        for result in run_to_end(engine, batch, limit_s):
            if isinstance(result, Failure):
                raise ConfigError(f"warm-up failed on {result.id}: {describe(result.error)}")
