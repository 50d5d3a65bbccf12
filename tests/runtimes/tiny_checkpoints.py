"""Small checkpoints with random weights and small tokenizers, made on the spot."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

START, PAD, END, UNKNOWN = 0, 1, 2, 3
WORDS = [f"w{number}" for number in range(4, 64)]
VOCABULARY = ["<s>", "<pad>", "</s>", "<unk>", *WORDS]
POSITIONS = 128
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": PAD, "eos_token_id": END}

# Weights this large make an output depend on its input, which the usual ones hardly do.
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.3,
    "bos_token_id": START,
}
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

GROUPED = {"num_key_value_heads": 2}
WINDOWED = {"use_sliding_window": True, "sliding_window": 7}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}
# Each has what sets its family apart.
DECODER_CONFIGS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED | {"rope_parameters": LLAMA_3_ROPE, "mlp_bias": True},
    "mistral": GROUPED | {"sliding_window": 11, "head_dim": 10},
    "qwen2": GROUPED | WINDOWED | {"max_window_layers": 1, "rope_parameters": YARN},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 12, "tie_word_embeddings": True},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "gpt_neox": {},
    "gemma3_text": GROUPED
    | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": GROUPED,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {},
    "gemma2": GROUPED | {"head_dim": 8},
}
FUSED_DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3"]
INTERFACE_DECODERS = ["gpt_neox", "gemma3_text", "phi3", "opt"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for it in messages %}<|im_start|>{{ it.role }}\n{{ it.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
CITY = {"$ref": "#/$defs/City"}
SCHEMA = {
    "type": "object",
    "properties": {
        "from": CITY,
        "to": {"anyOf": [CITY, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 99},
        "note": {"type": "string", "maxLength": 5},
    },
    "required": ["from", "to", "days", "note"],
    "additionalProperties": False,
    "$defs": {"City": {"enum": ["Zürich", "Oslo", 'A "B"']}},
}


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


def save_decoder(folder: Path, model_type: str, **generation: Any) -> Path:
    config = TOKENS | SHAPE | DECODER_CONFIGS[model_type]
    model = _random_model(transformers.AutoModelForCausalLM, model_type, config)
    with torch.no_grad():
        model.get_output_embeddings().weight[END] *= 1.5
    model.generation_config.update(**generation)
    # A prompt that ended in the end token would often be followed by another.
    return _save(folder, model, "<s> $A")


def save_generator(folder: Path, model_type: str, **generation: Any) -> Path:
    save = save_seq2seq if model_type in SEQ2SEQ_CONFIGS else save_decoder
    return save(folder, model_type, **generation)


def save_encoder(folder: Path, model_class: Any, model_type: str = "bert", **config: Any) -> Path:
    model = _random_model(model_class, model_type, TOKENS | SHAPE | config)
    return _save(folder, model, has_types=getattr(model.config, "type_vocab_size", 0) > 1)


def sentence(length: int, seed: int = 0) -> str:
    """As many tokens as `length`, before the end token."""
    return " ".join(random.Random(f"{length} {seed}").choices(WORDS, k=length))


def _random_model(model_class: Any, model_type: str, config: dict[str, Any]) -> Any:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = model_class.from_config(transformers.AutoConfig.for_model(model_type, **config))
        # Biases start at 0 and norms at 1, where leaving one out would go unnoticed.
        with torch.no_grad():
            for vector in (it for it in model.parameters() if it.dim() == 1):
                vector += 0.1 * torch.randn_like(vector)
        return model


def _save(folder: Path, model: Any, template: str = "$A </s>", has_types: bool = False) -> Path:
    words = Tokenizer(models.WordLevel({word: id for id, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special_tokens = [("<s>", START), ("</s>", END)]
    words.post_processor = processors.TemplateProcessing(
        template, f"{template} $B:1 </s>:1", special_tokens=special_tokens
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def save_speller(folder, model_type, template=TEMPLATE):
    """A random model that writes one byte at a time."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = Tokenizer(models.BPE({it: id for id, it in enumerate(alphabet)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, eos_token="<|im_end|>", bos_token="<|im_start|>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    # Like many real heads, this one has more rows than the tokenizer has tokens.
    own = {"vocab_size": 272, "eos_token_id": tokenizer.eos_token_id, "num_key_value_heads": 2}
    config = SHAPE | own | {"max_position_embeddings": 512, "pad_token_id": 271}
    torch.manual_seed(0)
    model_config = transformers.AutoConfig.for_model(model_type, **config)
    transformers.AutoModelForCausalLM.from_config(model_config).save_pretrained(folder)
    return folder
