"""The workloads' models on their own libraries, as a careful user would batch them.

Each `load` gives a function from a list of requests to their outputs, in Celeriac's form.
"""

import json
from functools import cache
from importlib.metadata import version

from benchmarks.workloads import OUTPUT


def load(workload, prepacked=False):
    loaders = {"seq2seq": _generator, "text-classification": _classifier, "sklearn": _estimator}
    return loaders[workload.runtime](workload.source, prepacked)


def expected(workload, numbers):
    """The essence of the stock output for each numbered request, run alone. Kept between runs."""
    libraries = "-".join(version(name) for name in ("torch", "transformers", "scikit-learn"))
    file = OUTPUT / "expected" / f"{workload.name}-{libraries}.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    keys = {number: json.dumps(workload.request(number)) for number in numbers}
    if missing := set(keys.values()) - known.keys():
        predict = _load_once(workload)
        known |= {key: workload.essence(predict([json.loads(key)])[0]) for key in missing}
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(known))
    return {number: known[key] for number, key in keys.items()}


_load_once = cache(load)


def _generator(source, prepacked):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model, encode, tokenizer = _checkpoint(AutoModelForSeq2SeqLM, source, prepacked)
    end = model.generation_config.eos_token_id

    def output(tokens):
        count = tokens.index(end) + 1 if end in tokens else len(tokens)
        return {"text": tokenizer.decode(tokens[:count], skip_special_tokens=True), "tokens": count}

    @torch.inference_mode()
    def predict(requests):
        # The batch runs as far as its longest request. Greedy tokens don't depend on those that
        # follow, so each answer is a prefix of its row.
        limits = [request.get("params", {}).get("max_new_tokens") for request in requests]
        longest = max(limits) if all(limits) else None
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest} if longest else {}
        rows = model.generate(**encode(requests), **lengths)[:, 1:].tolist()
        return [output(row[:limit]) for row, limit in zip(rows, limits, strict=True)]

    return predict


def _classifier(source, prepacked):
    import torch
    from transformers import AutoModelForSequenceClassification

    model, encode, _ = _checkpoint(AutoModelForSequenceClassification, source, prepacked)

    @torch.inference_mode()
    def predict(requests):
        scores, indexes = model(**encode(requests)).logits.softmax(-1).max(-1)
        return [
            {"label": model.config.id2label[index], "score": score}
            for index, score in zip(indexes.tolist(), scores.tolist(), strict=True)
        ]

    return predict


def _checkpoint(model_class, source, prepacked):
    import torch
    from transformers import AutoTokenizer

    model = model_class.from_pretrained(source, dtype=torch.float32).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(source)
    if prepacked:
        from celeriac_workers.runtimes.text.prepack import DECODER_ROWS, ENCODER_ROWS, prepack

        prepack(model, DECODER_ROWS if model.config.is_encoder_decoder else ENCODER_ROWS)

    def encode(requests):
        texts = [request["input"] for request in requests]
        return tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)

    return model, encode, tokenizer


def _estimator(source, _prepacked):
    import joblib
    import numpy as np

    estimator = joblib.load(source)

    def predict(requests):
        rows = np.array([request["input"][0] for request in requests])
        return [[label] for label in estimator.predict(rows).tolist()]

    return predict
