"""The process that a model is measured in. It reads an `Order`, and writes what it found."""

import os
import sys
from pathlib import Path

import msgspec

from celeriac import _values as values
from celeriac._manifest import Manifest
from celeriac._processes import die_with_parent
from celeriac.errors import ConfigError
from celeriac_workers.planning.advice import Profile
from celeriac_workers.planning.measure import Order
from celeriac_workers.planning.profiler import profile
from celeriac_workers.replica.examples import example_inputs, example_request
from celeriac_workers.replica.loader import load_model
from celeriac_workers.replica.outcomes import describe


def run(order: Order) -> Profile:
    manifest = Manifest.model_validate_json(order.manifest_json)
    inputs = {label: values.decode(input) for label, input in order.samples.items()}
    engine = load_model(manifest, Path(order.folder), order.device).engine
    inputs = inputs or example_inputs(manifest, engine.examples)
    if not inputs:
        raise ConfigError("It has no sample inputs. Add examples to model.yaml, or pass --inputs.")
    examples = [example_request(label, input, manifest) for label, input in inputs.items()]
    return profile(engine, examples, manifest.batch)


if __name__ == "__main__":
    die_with_parent()
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    # Whatever the model prints goes to standard error.
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        try:
            answer.write(msgspec.json.encode(run(order)))
        except Exception as error:
            answer.write(msgspec.json.encode(describe(error)))
    # A model's threads or exit handlers must not keep this process alive.
    os._exit(0)
