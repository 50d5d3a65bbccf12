"""From a request's tensors to jobs, and from their outputs to tensors. Pure.

The way in never needs the model's signature, which is unknown until the model has loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from celeriac import _values as values
from celeriac._repository import Listing
from celeriac.errors import InvalidRequest, TooLarge
from celeriac_api.protocols.model_metadata import (
    CUSTOM,
    MEDIA,
    TABULAR,
    RegisteredModel,
    TensorSpec,
)
from celeriac_api.protocols.running import Work, job_each
from celeriac_api.protocols.v2.tensors import Tensor, tensor_of
from celeriac_api.reading import MAX_BODY_BYTES

MLSERVER_RUNTIMES = frozenset({"sklearn", "mlflow"})

_METHODS = ("predict", "predict_proba", "transform")
_KSERVE_OUTPUT = "output-0"
_PAIR = {"text", "text_pair"}
_UNNAMED_OUTPUTS = {"mlflow": "output-1", "embedding": "embedding"}


@dataclass(slots=True)
class Plan:
    works: list[Work]
    is_split: bool = False
    """Whether each element of the one input became a job."""


def plan_jobs(
    listing: Listing,
    tensors: list[Tensor],
    content_type: str | None,
    params: dict[str, Any],
    requested: Sequence[str],
) -> Plan:
    runtime, first = listing.runtime, tensors[0]
    if content_type in ("np", "str") and len(tensors) > 1:
        raise InvalidRequest(f"The content_type {content_type} takes exactly one input.")
    is_strings = len(tensors) == 1 and first.datatype == "BYTES"
    if runtime in CUSTOM and (not is_strings or content_type not in (None, "str")):
        return Plan([Work(first.nested() if content_type == "np" else _by_name(tensors), params)])
    if runtime == "rerank":
        return Plan([Work(_query_and_documents(tensors), params)])
    if runtime == "text-classification" and {it.name for it in tensors} == _PAIR:
        return Plan(job_each(_pairs(tensors), params), is_split=True)
    if runtime not in TABULAR:
        if not is_strings:
            raise InvalidRequest(f"{listing.name} takes one BYTES input, with an element per job.")
        return Plan(job_each(first.elements, params), is_split=True)

    is_lone_column = content_type == "pd" and len(tensors) == 1 and runtime != "onnx"
    input = _rows_of_column(first) if is_lone_column else _by_name(tensors)
    if runtime != "sklearn":
        return Plan([Work(input, params)])
    # An estimator's outputs are its methods. Like MLServer, it ignores other parameters.
    chosen = {"method": params["method"]} if "method" in params else {}
    if unknown := [name for name in requested if name not in (*_METHODS, _KSERVE_OUTPUT)]:
        raise _unknown_output(unknown[0], _METHODS)
    return Plan(
        [
            Work(input, chosen if name == _KSERVE_OUTPUT else {"method": name})
            for name in requested or [_KSERVE_OUTPUT]
        ]
    )


def answer_tensors(
    model: RegisteredModel, plan: Plan, outputs: list[Any], requested: Sequence[str]
) -> tuple[list[Tensor], bool]:
    """Also tells whether the tensors are the columns of a table."""
    runtime = model.listing.acts_as
    declared = {spec.name: spec.datatype for spec in declared_outputs(model)}
    output = outputs if plan.is_split else outputs[0]
    if runtime in MEDIA:
        # Otherwise a tensor's rank would depend on whether the jobs' lists are equally long.
        output = [_with_lists_as_json(each) for each in outputs]
    is_table = runtime != "sklearn" and _is_table(output)
    if runtime == "sklearn":
        method = plan.works[0].params.get("method") or model.listing.method
        default = method or next(iter(declared), _METHODS[0])
        named = dict(zip(requested or [default], map(_as_matrix, outputs), strict=True))
    elif is_table:
        named = {name: [row[name] for row in output] for name in output[0]}
    elif isinstance(output, dict):
        named = output
    else:
        name = _UNNAMED_OUTPUTS.get(runtime, _KSERVE_OUTPUT)
        aliases = [_KSERVE_OUTPUT, *declared] if len(declared) == 1 else [_KSERVE_OUTPUT]
        named = dict.fromkeys([name, *aliases] if requested else [name], output)
        if len(declared) == 1:
            declared = dict.fromkeys(named, *declared.values())

    if unknown := [name for name in requested if name not in named]:
        raise _unknown_output(unknown[0], list(named))
    tensors = [tensor_of(name, named[name], declared.get(name)) for name in requested or named]
    for tensor in tensors:
        tensor.shape = _as_answered(tensor.shape, runtime)
    return tensors, is_table


def declared_outputs(model: RegisteredModel) -> list[TensorSpec]:
    return [
        TensorSpec(spec.name, spec.datatype, _as_answered(spec.shape, model.listing.runtime))
        for spec in (model.signature.outputs if model.signature else ())
    ]


def _as_answered(shape: list[int], runtime: str) -> list[int]:
    """MLServer's clients expect a column where a model gives a vector."""
    return [*shape, 1] if runtime in MLSERVER_RUNTIMES and len(shape) == 1 else shape


def _by_name(tensors: list[Tensor]) -> dict[str, Any]:
    return {tensor.name: tensor.nested() for tensor in tensors}


def _query_and_documents(tensors: list[Tensor]) -> dict[str, Any]:
    named = {tensor.name: tensor.elements for tensor in tensors}
    if named.keys() != {"query", "documents"} or len(named["query"]) != 1:
        raise InvalidRequest("A reranker takes the BYTES inputs query, of size 1, and documents.")
    return named | {"query": named["query"][0]}


def _pairs(tensors: list[Tensor]) -> list[dict[str, Any]]:
    named = {tensor.name: tensor.elements for tensor in tensors}
    if len(named["text"]) != len(named["text_pair"]):
        raise InvalidRequest("The inputs text and text_pair must be of one size.")
    return [dict(zip(named, pair, strict=True)) for pair in zip(*named.values(), strict=True)]


def _with_lists_as_json(output: Any) -> Any:
    if isinstance(output, dict):
        return {name: _json_if_list(member) for name, member in output.items()}
    return _json_if_list(output)


def _json_if_list(value: Any) -> Any:
    return values.encode(value).decode() if isinstance(value, list) else value


def _rows_of_column(tensor: Tensor) -> list[dict[str, Any]]:
    """Under its name alone, a model that names no columns would take it for the whole table."""
    cells = tensor.elements if tensor.shape[1:] in ([], [1]) else tensor.nested()
    if len(cells) * (len(tensor.name.encode()) + len('{"":0},')) > MAX_BODY_BYTES:
        raise TooLarge(f"As a table, the input is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    return [{tensor.name: cell} for cell in cells]


def _is_table(output: Any) -> bool:
    return (
        isinstance(output, list)
        and bool(output)
        and all(isinstance(row, dict) and row.keys() == output[0].keys() for row in output)
    )


def _as_matrix(output: Any) -> Any:
    return [list(row.values()) for row in output] if _is_table(output) else output


def _unknown_output(name: str, known: Sequence[str]) -> InvalidRequest:
    return InvalidRequest(f"No output is named {name!r:.60}. There are: {', '.join(known):.500}.")
