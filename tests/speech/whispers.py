"""A tiny random Whisper, and what transformers makes of a recording alone."""

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from celeriac_workers.runtimes import speech_to_text
from celeriac_workers.runtimes.base import Setup
from tests.speech.recordings import RATE, decoded

WINDOW_S = 2
LANGUAGES = ["en", "de", "fr", "ja"]


def load(folder, **setup):
    return speech_to_text.load(Setup(folder, **setup))


def save_whisper(folder, **generation):
    """Its windows are 2 s long. A setting of None is left out of its generation config."""
    letters = sorted(ByteLevel.alphabet())
    names = ["startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev"]
    special = [f"<|{name}|>" for name in (*names, "nospeech", "notimestamps")]
    vocabulary = {token: id for id, token in enumerate([*letters, "<|endoftext|>", *special])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=special)
    tokenizer.add_tokens([f"<|{place / 50:.2f}|>" for place in range(50 * WINDOW_S + 1)])
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=WINDOW_S)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)

    id = {name.strip("<|>"): id for name, id in vocabulary.items() if len(name) > 1}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), id["endoftext"])
    tokens["decoder_start_token_id"] = id["startoftranscript"]
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=20,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        max_source_positions=50 * WINDOW_S,
        max_target_positions=32,
        init_std=0.3,
        **tokens,
    )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.WhisperForConditionalGeneration(config)
        for vector in (it for it in model.parameters() if it.dim() == 1):
            vector += 0.1 * torch.randn_like(vector)
        # So that windows end at many lengths, with and without a timestamp.
        model.proj_out.weight[id["endoftext"]] = 0.6 * torch.randn(config.d_model)
    settings = tokens | {
        "is_multilingual": True,
        "lang_to_id": {f"<|{code}|>": id[code] for code in LANGUAGES},
        "task_to_id": {task: id[task] for task in ("transcribe", "translate")},
        "forced_decoder_ids": [[1, None], [2, id["transcribe"]]],
        "no_timestamps_token_id": id["notimestamps"],
        "prev_sot_token_id": id["startofprev"],
        "max_initial_timestamp_index": 20,
        "max_length": 32,
        "suppress_tokens": [*range(0, 256, 3), *(id[name] for name in names)],
        "begin_suppress_tokens": [id["endoftext"], *range(len(vocabulary), len(vocabulary) + 9)],
    }
    settings = {name: it for name, it in (settings | generation).items() if it is not None}
    model.save_pretrained(folder)
    transformers.GenerationConfig(**settings).to_json_file(folder / "generation_config.json")
    return folder


class Stock:
    """Unmodified transformers, given one whole recording at a time."""

    def __init__(self, folder):
        auto = transformers.AutoModelForSpeechSeq2Seq
        self.model = auto.from_pretrained(folder, dtype=torch.float32)
        processor = transformers.WhisperProcessor.from_pretrained(folder)
        self.extractor, self.tokenizer = processor.feature_extractor, processor.tokenizer

    def features(self, samples):
        """As its pipeline extracts them."""
        is_long = len(samples) > self.extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        return self.extractor(
            samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole
        )

    def transcribe(self, recording, params):
        samples, arguments = decoded(recording), dict(params)
        if prompt := arguments.pop("prompt", None):
            arguments["prompt_ids"] = self.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        (found,) = self.model.generate(
            **self.features(samples), return_timestamps=True, return_segments=True, **arguments
        )["segments"]
        segments = [
            {
                "start_s": round(float(it["start"]), 2),
                "end_s": round(float(it["end"]), 2),
                "text": self.tokenizer.decode(it["tokens"], skip_special_tokens=True),
            }
            for it in found
        ]
        names = {
            id: name for name, id in getattr(self.model.generation_config, "lang_to_id", {}).items()
        }
        language = next((names[it] for it in found[0]["result"].tolist() if it in names), "en")
        return {
            "text": "".join(it["text"] for it in segments),
            "language": language.strip("<|>"),
            "duration_s": round(len(samples) / RATE, 3),
            "segments": segments,
        }
