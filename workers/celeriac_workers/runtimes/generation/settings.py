"""Which of the settings in a checkpoint's generation_config.json have a say in its text."""

from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig

# These say how `generate` works or what it returns, and not which tokens it picks.
_BOOKKEEPING = {
    "assistant_confidence_threshold",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "assistant_lookbehind",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "continuous_batching_config",
    "disable_compile",
    "eos_token_id",
    "is_assistant",
    "low_memory",
    "max_cache_len",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "pad_token_id",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
    "speculation_type",
    "target_lookbehind",
    "transformers_version",
    "use_cache",
    "use_mtp",
}
# The value at which a setting does nothing. Trainers save configs that spell these out.
_NEUTRAL: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "diversity_penalty": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "min_p": 0,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "renormalize_logits": False,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "typical_p": 1,
}


def effective_settings(config: GenerationConfig) -> dict[str, Any]:
    # `generate` ignores the members that a checkpoint's author has made up.
    known = {name for name in vars(GenerationConfig()) if not name.startswith("_")} - _BOOKKEEPING
    return without_neutral({name: getattr(config, name, None) for name in known})


def without_neutral(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value for name, value in settings.items() if value not in (None, _NEUTRAL.get(name))
    }
