"""Tiny folders that sentence-transformers saves itself."""

import json

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoModel

from tests.runtimes.tiny_checkpoints import SHAPE, save_encoder, save_generator

WIDTH = SHAPE["hidden_size"]
ENCODERS = {"bert": {}, "roberta": {"type_vocab_size": 1}, "mpnet": {}}


def transformer(folder, model_type="bert", **settings):
    base = folder / f"base-{model_type}"
    if model_type in ENCODERS:
        save_encoder(base, AutoModel, model_type, **ENCODERS[model_type])
    else:
        save_generator(base, model_type)
    return Transformer(str(base), **settings)


def save_embedder(folder, modules=None, **settings):
    modules = modules or [transformer(folder), Pooling(WIDTH)]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder / "saved"), create_model_card=False)
    return folder / "saved"


def update_json(file, **members):
    file.write_text(json.dumps(json.loads(file.read_text()) | members))


def assert_close(actual, expected):
    torch.testing.assert_close(
        torch.tensor(actual), torch.as_tensor(expected), atol=1e-4, rtol=1e-4
    )
