"""Small checkpoints with random weights and a word-level tokenizer, made on the spot."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

START, PAD, END, UNKNOWN = 0, 1, 2, 3
WORDS = [f"w{number}" for number in range(4, 64)]
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *WORDS]
POSITIONS = 128
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "eos_token_id": END}

# Weights this large make an output depend on its input, which the usual ones hardly do.
BART_LIKE = TOKENS | {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": POSITIONS,
    "init_std": 0.3,
}
SEQ2SEQ_CONFIGS = {
    "t5": TOKENS
    | {
        "d_model": 32,
        "d_kv": 6,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": PAD,
        "initializer_factor": 2.0,
    },
    "bart": BART_LIKE | {"decoder_start_token_id": END, "forced_eos_token_id": END},
    "pegasus": BART_LIKE
    | {"decoder_start_token_id": PAD, "forced_eos_token_id": END, "scale_embedding": True},
    "marian": BART_LIKE | {"decoder_start_token_id": PAD, "forced_eos_token_id": END},
}
FAMILIES = ["t5", "bart", "pegasus"]


def save_seq2seq(folder: Path, model_type: str, **generation: Any) -> Path:
    model = _random_model(
        transformers.AutoModelForSeq2SeqLM, model_type, SEQ2SEQ_CONFIGS[model_type]
    )
    # Favour the end token, so that sequences stop at many different lengths.
    with torch.no_grad():
        if model_type == "t5":
            model.lm_head.weight[END] *= 2
        else:
            model.final_logits_bias.normal_(std=0.3)[0, END] = 3.5 if model_type == "bart" else 2.5
    model.generation_config.update(**generation)
    return _save(folder, model)


def save_encoder(folder: Path, model_class: Any, model_type: str = "bert", **config: Any) -> Path:
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.3,
        "bos_token_id": START,
    }
    return _save(folder, _random_model(model_class, model_type, TOKENS | shape | config))


def sentence(length: int, seed: int = 0) -> str:
    """As many tokens as `length`, before the end token."""
    return " ".join(random.Random(f"{length} {seed}").choices(WORDS, k=length))


def _random_model(model_class: Any, model_type: str, config: dict[str, Any]) -> Any:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return model_class.from_config(transformers.AutoConfig.for_model(model_type, **config))


def _save(folder: Path, model: Any) -> Path:
    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
