"""Trains the example's three scikit-learn models on generated data."""

from pathlib import Path

import joblib
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

for seed, name in enumerate(["churn", "fraud", "upsell"]):
    rows, labels = make_classification(n_features=8, random_state=seed)
    model = LogisticRegression().fit(rows, labels)
    joblib.dump(model, Path(__file__).parent / name / "model.joblib")
