"""The pipelines in `examples/`."""

import httpx
import joblib
import psutil
import pytest

from tests.examples import add_example, start_feature_store


def test_triage_calls_its_second_model_only_for_a_high_risk(stack):
    add_example(stack, "triage")
    api = stack.serve().api

    calm, risky = (api.predict("triage", [value] * 16).json() for value in (0, 1))

    assert calm["output"] == {"risk": 0.5}
    assert [step["model"] for step in calm["steps"]] == ["screen"]
    assert [step["model"] for step in risky["steps"]] == ["screen", "detail"]
    assert risky["output"]["kind"] in range(5)
    assert api.post("/wfpredict/triage", json=[0] * 16).json() == {"risk": 0.5}
    mapped = " ".join(
        m.path for m in psutil.Process(api.replicas("triage")[0]["pid"]).memory_maps()
    )
    assert "uvloop" in mapped
    assert "torch" not in mapped


def test_score_feeds_fetched_features_to_three_models_past_a_stalled_fetch(stack):
    add_example(stack, "features")
    store = start_feature_store(stack)
    api = stack.serve().api
    api.await_ready("churn", "fraud", "upsell")
    stalled = api.queue("score", {"customer": 0})
    api.await_running(stalled)

    scores = api.predict("score", {"customer": 7}).json()["output"]

    assert api.job(stalled)["status"] == "running"
    features = httpx.get(store, params={"customer": 7}, trust_env=False).json()
    for name in ("churn", "fraud", "upsell"):
        model = joblib.load(stack.repository / name / "model.joblib")
        assert scores[name] == pytest.approx(model.predict_proba([features])[0][1])
    assert api.predict("score", "seven").status_code == 422
