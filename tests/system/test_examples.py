"""The pipelines in `examples/`."""

import runpy
import shutil

import httpx
import joblib
import psutil
import pytest

from tests.examples import add_example, start_feature_store
from tests.harness import ROOT

LONG_SUMMARY = ROOT / "examples" / "long_summary"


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


def test_summarize_reads_all_of_a_document_that_is_longer_than_its_models_window(stack):
    shutil.copytree(LONG_SUMMARY, stack.repository, dirs_exist_ok=True)
    api = stack.serve().api
    document = " ".join(f"In week {n}, the council repaired bridge {n}." for n in range(110))

    job = api.predict("summarize", document).json()

    steps = [api.job(step["id"]) for step in job["steps"]]
    *pieces, last = steps
    assert api.predict("summarizer", document).status_code == 422
    assert len(pieces) == 3
    assert sum(piece["usage"]["input_tokens"] for piece in pieces) > 2 * 512
    assert job["output"]["text"] == last["output"]["text"]
    assert "bridge" in job["output"]["text"]


@pytest.mark.parametrize("text", ["One two. " * 90, "1,2;" * 300, "Ünï 文字 " * 120, "Short."])
def test_summarize_splits_any_text_into_pieces_that_fit_and_loses_none_of_it(text):
    example = runpy.run_path(LONG_SUMMARY / "summarize" / "pipeline.py")
    tokenizer = example["load_tokenizer"]("google-t5/t5-small")

    pieces = example["split"](text, tokenizer, 50)

    assert "".join(pieces) == text
    # A piece that starts inside a word gets a token for a word's start, and each an end token.
    assert max(len(tokenizer.encode(piece)) for piece in pieces) <= 52
