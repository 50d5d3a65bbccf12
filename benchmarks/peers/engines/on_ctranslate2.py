import json
import os
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.peers.engines import heads, in_batches, serve, settings, tokenizer

given, words = settings(), tokenizer()


def prefer_avx512():
    """CTranslate2 stops at AVX2 unless it is told, though AVX-512 is faster."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and "avx512bw" in cpuinfo.read_text():
        os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")


def load(model_class):
    return model_class(
        str(given.file("model")),
        compute_type=given.precision,
        inter_threads=given.workers,
        intra_threads=given.threads,
    )


def encoder():
    model, head = load(ctranslate2.Encoder), heads.load()

    def predict(requests):
        rows = [words.encode(request["input"]).ids for request in requests]
        vectors = np.asarray(model.forward_batch(rows).last_hidden_state)
        return [head(padded[: len(row)]) for padded, row in zip(vectors, rows, strict=True)]

    return predict


def generator():
    model = load(ctranslate2.Translator)
    config = json.loads(given.file("generation_config.json").read_text())

    def predict(requests):
        rows = [words.encode(request["input"]).tokens for request in requests]
        search = beam_search if config.get("num_beams", 1) > 1 else greedy_search
        results = model.translate_batch(rows, return_end_token=True, **search(requests, config))
        tokens = [list(map(words.token_to_id, result.hypotheses[0])) for result in results]
        return [{"text": words.decode(row), "tokens": len(row)} for row in tokens]

    return predict


def greedy_search(requests, _config):
    """Each row leaves the batch at its own length."""
    lengths = [request["params"]["max_new_tokens"] for request in requests]
    return {
        "beam_size": 1,
        "min_decoding_length": max(lengths),
        "max_decoding_length": max(lengths),
        "callback": lambda token: token.step + 1 >= lengths[token.batch_id],
    }


def beam_search(requests, config):
    """The checkpoint's own settings, whose lengths include the decoder's start token."""
    params = requests[0].get("params", {})
    return {
        "beam_size": config["num_beams"],
        "length_penalty": config["length_penalty"],
        "no_repeat_ngram_size": config["no_repeat_ngram_size"],
        "target_prefix": [[words.id_to_token(config["forced_bos_token_id"])]] * len(requests),
        "min_decoding_length": params.get("min_new_tokens", config["min_length"] - 1),
        "max_decoding_length": params.get("max_new_tokens", config["max_length"] - 1),
    }


if __name__ == "__main__":
    prefer_avx512()
    serve(in_batches(generator() if given.runtime == "seq2seq" else encoder()))
