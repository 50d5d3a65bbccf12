"""The queries that the dashboard, the alert rules and the KEDA overlay make."""

import json

import yaml

from tests.harness import ROOT

_dashboard = json.loads((ROOT / "monitoring" / "dashboard.json").read_text())
_groups = yaml.safe_load((ROOT / "monitoring" / "alerts.yml").read_text())["groups"]
_keda = [yaml.safe_load(file.read_text()) for file in (ROOT / "k8s" / "keda").glob("*.yaml")]

PANELS = [target["expr"] for panel in _dashboard["panels"] for target in panel.get("targets", [])]
VARIABLES = [v["query"] for v in _dashboard["templating"]["list"] if v["type"] == "query"]
ALERTS = {rule["alert"]: rule["expr"] for group in _groups for rule in group["rules"]}
SCALERS = [
    trigger["metadata"]["valueLocation"]
    for resource in _keda
    if resource["kind"] == "ScaledObject"
    for trigger in resource["spec"]["triggers"]
]
