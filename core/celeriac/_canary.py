"""Which model takes a job, when the one that was asked for has a canary. Pure."""

import hashlib
from collections.abc import Mapping

from celeriac._cluster import Cluster, ModelSpec


def route(cluster: Cluster, spec: ModelSpec, request_id: str) -> ModelSpec:
    """The jobs of one request share a side, so that no answer mixes two models' outputs."""
    canary = spec.canary
    if canary is None or cluster.is_paused(spec.name) or cluster.is_paused(canary.model):
        return spec
    digest = hashlib.blake2b(f"{spec.name} {request_id}".encode(), digest_size=6).digest()
    is_chosen = int.from_bytes(digest) / 2**48 < canary.share
    return cluster.specs.get(canary.model, spec) if is_chosen else spec


def canary_problem(spec: ModelSpec, specs: Mapping[str, ModelSpec]) -> str | None:
    """Why a canary doesn't do all that its manifest seems to ask."""
    if spec.canary is None:
        return None
    name, other = spec.name, spec.canary.model
    if other == name:
        return f"{name} names itself as its canary, which does nothing. Name the new version."
    if other not in specs:
        return f"{name}'s canary, {other}, is not a known model, so {name} keeps all of its jobs."
    if specs[other].canary:
        return f"{name}'s canary, {other}, has a canary too, which gets none of {name}'s jobs."
    return None
