runtime: sklearn
source: model.joblib
params: {method: predict_proba}
