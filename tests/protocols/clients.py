"""Requests as the protocols' clients write them."""

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def triton_client(api):
    return triton.InferenceServerClient(f"127.0.0.1:{api.port}", network_timeout=90)


def triton_input(name, array, is_binary=True):
    array = np.asarray(array)
    input = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return input.set_data_from_numpy(array, binary_data=is_binary)


def tensor(name, data, datatype="FP32", **fields):
    return {
        "name": name,
        "shape": list(np.shape(data)),
        "datatype": datatype,
        "data": data,
    } | fields


def infer(api, model, *inputs, **fields):
    """Gives the outputs by name."""
    response = api.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})
    assert response.status_code == 200, response.text
    return {output["name"]: output for output in response.json()["outputs"]}
