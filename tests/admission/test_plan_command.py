import json

import pytest


@pytest.fixture(scope="module")
def plan(shared_stack):
    stack, small = shared_stack, {"batch": {"max_size": 4}}
    stack.add_puppet("brisk", {"call_s": 0.01}, examples=["text"], **small)
    stack.add_puppet("bare", {"call_s": 0.01}, **small)
    stack.add_puppet("fatal", {"load_exits": True})
    stack.add_model("flow", runtime="pipeline", source="flow.py:flow")
    return lambda model, *flags: stack.run("plan", model, "--rate", 10, "--p99", 5, *flags)


def test_a_plan_is_printed_as_json_and_drawn(plan, tmp_path):
    run = plan("brisk", "--json", "--plot", tmp_path / "plan.png")

    found = json.loads(run.stdout)
    assert (run.returncode, found["replicas"], found["batch_size"]) == (0, 1, 4)
    assert 0.01 <= found["p50_s"] <= found["p99_s"] < 5
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_target_out_of_reach_is_explained_and_fails(plan, shared_stack, tmp_path):
    (tmp_path / "inputs.jsonl").write_text('"from the file"\n')

    run = plan("models/bare", "--p99", 0.005, "--inputs", tmp_path / "inputs.jsonl")

    assert run.returncode == 1
    assert "No number of replicas will do" in run.stdout
    assert set(shared_stack.inputs_seen("bare")) == {"from the file"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nobody"], "has no model nobody"),
        (["bare"], "Add examples to model.yaml, or pass --inputs"),
        (["fatal"], "exited with code 3"),
        (["flow"], "Plan each of the models that it calls"),
        (["brisk", "--rate", "nan"], "should be a number above 0"),
        (["brisk", "--inputs", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_what_cannot_be_planned_gets_its_cause(plan, arguments, cause):
    run = plan(*arguments)

    assert run.returncode != 0
    assert cause in run.stderr
    assert "Traceback" not in run.stderr
