"""Requests generated from the OpenAPI description, valid and not, against a real gateway."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    response_schema_conformance,
    status_code_conformance,
)

from tests.harness import ROOT

EXAMPLES_WITH_A_BODY, EXAMPLES_WITHOUT = 12, 3


@pytest.fixture(scope="module")
def server(shared_stack):
    # No webhook secret is set, so a generated webhook URL is refused and never called.
    shared_stack.add_model(
        "echo", [ROOT / "tests/models/echo.py"], runtime="python", source="echo.py:Echo"
    )
    server = shared_stack.serve()
    server.api.await_ready("echo")
    return server


def test_every_route_answers_generated_requests_as_it_is_described(server):
    schema = schemathesis.openapi.from_dict(server.api.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]

    statuses = {operation.label: fuzz(operation, server.api) for operation in operations}

    assert "Traceback" not in server.log()
    for path in ("/v1/models/{model}/predict", "/v1/models/{model}:predict"):
        assert 200 in statuses[f"POST {path}"]
    assert 400 in statuses["POST /v2/models/{model}/infer"]


def fuzz(operation, api):
    """Gives the statuses that were seen."""
    statuses = set()
    takes_body = bool(operation.body)
    # Generated names would stop nearly every body at a 404.
    known = {"model": "echo", "version": "1"} if takes_body else {}
    modes = GenerationMode if takes_body else [GenerationMode.POSITIVE]

    @settings(
        max_examples=EXAMPLES_WITH_A_BODY if takes_body else EXAMPLES_WITHOUT,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes))
    def check(case):
        case.path_parameters |= {k: v for k, v in known.items() if f"{{{k}}}" in operation.path}
        response = case.call(base_url=api.url)
        statuses.add(response.status_code)
        # A generated wait or deadline may be too short to be met.
        assert response.status_code < 500 or response.status_code == 504, response.text
        case.validate_response(
            response, checks=[status_code_conformance, response_schema_conformance]
        )

    check()
    return statuses
