"""Serves tests/models/craftsman.py."""

from tests.harness import ROOT

_SOURCE = ROOT / "tests" / "models" / "craftsman.py"


def add_craftsman(stack, **manifest):
    code = {"runtime": "python", "source": "craftsman.py:Craftsman"}
    stack.add_model("craftsman", [_SOURCE], **code, **manifest)
    stack.add_model("flow", [_SOURCE], runtime="pipeline", source="craftsman.py:flow")


def orders(*pairs):
    return {"orders": list(pairs)}
