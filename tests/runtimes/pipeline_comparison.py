"""Compares the transformers runtime with the stock pipeline, which gets each input alone."""

import io
import wave

import numpy as np
import pytest
import transformers
from PIL import Image

from celeriac import _values as values
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.transformers import load


def serve(folder, task, **options):
    return load(Setup(folder, options={"task": task} | options))


def outputs_of(model, inputs, params):
    """Also gives the number of rows in each of the model's calls."""
    sizes = []

    def count(_, arguments, keywords):
        given = (keywords.get(name) for name in ("pixel_values", *keywords))
        sizes.append(len(next(it for it in given if hasattr(it, "shape"))))

    with model._pipe.model.register_forward_pre_hook(count, with_kwargs=True):
        answers = model.predict(inputs, params)
    return [values.decode(values.encode(answer.output)) for answer in answers], sizes


def assert_equals_pipeline(folder, task, inputs, params, tolerance=1e-4):
    outputs, sizes = outputs_of(serve(folder, task), inputs, params)
    stock = transformers.pipeline(task, str(folder), dtype="float32", device="cpu")
    for input, output in zip(inputs, outputs, strict=True):
        given = decoded(input)
        is_keywords = task == "image-text-to-text" and isinstance(given, dict)
        expected = stock(**given, **params) if is_keywords else stock(given, **params)
        assert output, "An empty answer would equal any other."
        assert_same(output, expected, tolerance)
    return sizes


def decoded(input):
    if isinstance(input, dict):
        return {name: decoded(value) for name, value in input.items()}
    if isinstance(input, list):
        return [decoded(value) for value in input]
    if not isinstance(input, bytes):
        return input
    if input[8:12] != b"WAVE":
        return Image.open(io.BytesIO(input))
    with wave.open(io.BytesIO(input)) as wav:
        return np.frombuffer(wav.readframes(wav.getnframes()), np.int16) / np.float32(2**15)


def assert_same(found, expected, tolerance):
    if isinstance(expected, Image.Image):
        # A level of grey may round either way.
        np.testing.assert_allclose(np.int16(decoded(found)), np.int16(expected), atol=1)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_same(found[name], expected[name], tolerance)
    elif hasattr(expected, "tolist"):
        assert_same(found, expected.tolist(), tolerance)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance)
    else:
        assert found == expected
