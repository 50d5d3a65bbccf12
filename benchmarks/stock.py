"""The workloads' models on their own libraries, as a careful user would batch them.

Each `load` gives a function from a list of requests to their outputs, in Celeriac's form.
"""

import json
from importlib.metadata import version

from benchmarks.workloads import OUTPUT

# Alone, each of their requests takes many seconds. A batch can flip only a near tie, and no target
# asks that all of their texts be equal.
_EXPECTED_IN_BATCHES = {"bart": 8, "chat": 44}


def load(workload):
    loaders = {
        "seq2seq": _generator,
        "text-generation": _chat_model,
        "text-classification": _classifier,
        "embedding": _embedder,
        "sklearn": _estimator,
    }
    return loaders[workload.runtime](workload.source)


def expected(workload, requests):
    """The essence of the stock output for each request, alone by default. Kept between runs.

    `requests` are JSON texts, and so are the keys of the result.
    """
    libraries = "-".join(version(name) for name in ("torch", "transformers", "scikit-learn"))
    file = OUTPUT / "expected" / f"{workload.name}-{libraries}.json"
    known = json.loads(file.read_text()) if file.exists() else {}
    if missing := sorted(set(requests) - known.keys()):
        print(f"Running the stock model on {len(missing)} inputs", flush=True)
        predict, size = load(workload), _EXPECTED_IN_BATCHES.get(workload.name, 1)
        for start in range(0, len(missing), size):
            keys = missing[start : start + size]
            outputs = predict(list(map(json.loads, keys)))
            known |= zip(keys, map(workload.essence, outputs), strict=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(known))
    return known


def _generator(source):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model, encode, tokenizer = _checkpoint(AutoModelForSeq2SeqLM, source)

    @torch.inference_mode()
    def predict(requests):
        # The batch runs as far as its longest request. Greedy tokens don't depend on those that
        # follow, so each answer is a prefix of its row.
        limits = [request.get("params", {}).get("max_new_tokens") for request in requests]
        longest = max(limits) if all(limits) else None
        lengths = {"min_new_tokens": longest, "max_new_tokens": longest} if longest else {}
        rows = model.generate(**encode(requests), **lengths)[:, 1:].tolist()
        return _texts(model, tokenizer, rows, limits)

    return predict


def _chat_model(source):
    from transformers import AutoModelForCausalLM

    model, _, tokenizer = _checkpoint(AutoModelForCausalLM, source)
    tokenizer.padding_side = "left"

    def predict(requests):
        prompts = tokenizer.apply_chat_template(
            [request["input"]["messages"] for request in requests],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        limits = [request["params"]["max_new_tokens"] for request in requests]
        rows = model.generate(**prompts, max_new_tokens=max(limits))
        return _texts(model, tokenizer, rows[:, prompts["input_ids"].shape[1] :].tolist(), limits)

    return predict


def _texts(model, tokenizer, rows, limits):
    """Each row of tokens, up to its limit or its end token."""
    end = model.generation_config.eos_token_id

    def output(tokens):
        count = tokens.index(end) + 1 if end in tokens else len(tokens)
        return {"text": tokenizer.decode(tokens[:count], skip_special_tokens=True), "tokens": count}

    return [output(row[:limit]) for row, limit in zip(rows, limits, strict=True)]


def _embedder(source):
    import torch
    from transformers import AutoModel

    model, encode, _ = _checkpoint(AutoModel, source)

    @torch.inference_mode()
    def predict(requests):
        batch = encode(requests)
        sums = (model(**batch).last_hidden_state * batch["attention_mask"][:, :, None]).sum(1)
        return torch.nn.functional.normalize(sums).tolist()

    return predict


def _classifier(source):
    import torch
    from transformers import AutoModelForSequenceClassification

    model, encode, _ = _checkpoint(AutoModelForSequenceClassification, source)

    @torch.inference_mode()
    def predict(requests):
        scores, indexes = model(**encode(requests)).logits.softmax(-1).max(-1)
        return [
            {"label": model.config.id2label[index], "score": score}
            for index, score in zip(indexes.tolist(), scores.tolist(), strict=True)
        ]

    return predict


def _checkpoint(model_class, source):
    import torch
    from transformers import AutoTokenizer

    model = model_class.from_pretrained(source, dtype=torch.float32).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(source)

    def encode(requests):
        texts = [request["input"] for request in requests]
        return tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)

    return model, encode, tokenizer


def _estimator(source):
    import joblib
    import numpy as np

    estimator = joblib.load(source)

    def predict(requests):
        rows = np.array([request["input"][0] for request in requests])
        return [[label] for label in estimator.predict(rows).tolist()]

    return predict
