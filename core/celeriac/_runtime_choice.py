"""Which runtime serves a checkpoint, judged by its settings files. Pure."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celeriac._manifest import Runtime

MODULES = "modules.json"
"""sentence-transformers' list of the modules that it runs in turn."""

_PROCESSOR_FILES = {"preprocessor_config.json", "processor_config.json"}
_MEDIA_SETTINGS = {"vision_config", "audio_config", "image_size", "num_channels", "sampling_rate"}

_TASK_OF_MODEL_TYPE = {
    ("clap", "Model"): "zero-shot-audio-classification",
    ("layoutlm", "ForQuestionAnswering"): "document-question-answering",
    ("layoutlmv3", "ForQuestionAnswering"): "document-question-answering",
    ("musicgen", "ForConditionalGeneration"): "text-to-audio",
    ("owlv2", "ForObjectDetection"): "zero-shot-object-detection",
    ("owlvit", "ForObjectDetection"): "zero-shot-object-detection",
    ("grounding-dino", "ForObjectDetection"): "zero-shot-object-detection",
    ("sam", "Model"): "mask-generation",
    ("tapas", "ForQuestionAnswering"): "table-question-answering",
    ("vits", "Model"): "text-to-audio",
    ("clip", "CLIPModel"): "zero-shot-image-classification",
    ("siglip", "SiglipModel"): "zero-shot-image-classification",
    ("siglip2", "Siglip2Model"): "zero-shot-image-classification",
}
_TASK_OF_HEAD = {
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "ForDepthEstimation": "depth-estimation",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForKeypointMatching": "keypoint-matching",
    "ForObjectDetection": "object-detection",
    "ForVideoClassification": "video-classification",
    "Segmentation": "image-segmentation",
}


class Choice(NamedTuple):
    runtime: Runtime
    task: str | None = None
    """The pipeline's, for the transformers runtime."""


_CHOICE_OF_ADAPTER_TASK = {
    "CAUSAL_LM": Choice("text-generation"),
    "SEQ_2_SEQ_LM": Choice("seq2seq"),
    "SEQ_CLS": Choice("text-classification"),
    "TOKEN_CLS": Choice("transformers", "token-classification"),
    "FEATURE_EXTRACTION": Choice("embedding"),
}


@dataclass(frozen=True)
class Description:
    """What a checkpoint says of itself, without its weights."""

    files: Collection[str]
    config: dict[str, Any] = field(default_factory=dict)
    sentence_type: str | None = None
    """The sentence-transformers class that saved it, if one did."""
    adapter_task: str | None = None

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def labels(self) -> list[str]:
        return [str(label).lower() for label in (self.config.get("id2label") or {}).values()]

    @property
    def is_text_only(self) -> bool:
        return _PROCESSOR_FILES.isdisjoint(self.files) and _MEDIA_SETTINGS.isdisjoint(self.config)


def choose_runtime(model: Description) -> Choice | None:
    # Its modules decide what it computes, whatever class its weights were trained in.
    if model.sentence_type == "SentenceTransformer":
        return Choice("embedding")
    if model.sentence_type == "CrossEncoder" and not _has_several_labels(model):
        return Choice("rerank")
    if model.sentence_type not in (None, "CrossEncoder"):
        return None
    if model.adapter_task:
        return _CHOICE_OF_ADAPTER_TASK.get(model.adapter_task)

    architecture, config = model.architecture, model.config
    if architecture == "WhisperForConditionalGeneration":
        return Choice("speech-to-text")
    if task := _task_by_name(str(config.get("model_type")), architecture):
        return Choice("transformers", task)
    if architecture.endswith(("ForCausalLM", "LMHeadModel")) and "vision_config" not in config:
        return Choice("text-generation")
    if model.is_text_only:
        return _for_text(model)
    task = _task_for_media(architecture, config)
    return Choice("transformers", task) if task else None


def _has_several_labels(model: Description) -> bool:
    return model.architecture.endswith("ForSequenceClassification") and len(model.labels) != 1


def _task_by_name(model_type: str, architecture: str) -> str | None:
    for (family, head), task in _TASK_OF_MODEL_TYPE.items():
        if model_type == family and architecture.endswith(head):
            return task
    return next((task for head, task in _TASK_OF_HEAD.items() if architecture.endswith(head)), None)


def _for_text(model: Description) -> Choice | None:
    architecture, config = model.architecture, model.config
    if architecture.endswith("ForSequenceClassification"):
        return _for_classifier(model)
    if architecture.endswith("ForTokenClassification"):
        return Choice("transformers", "token-classification")
    if architecture.endswith("ForQuestionAnswering"):
        return None
    if config.get("is_encoder_decoder") and not architecture.endswith("EncoderModel"):
        return None if "prediction_length" in config else Choice("seq2seq")
    if architecture.endswith(("Model", "ForMaskedLM")) and "vocab_size" in config:
        return Choice("embedding")
    return None


def _for_classifier(model: Description) -> Choice:
    if any(label.startswith("entail") for label in model.labels):
        return Choice("transformers", "zero-shot-classification")
    is_marked = {"sentence_transformers", "sbert_ce_default_activation_function"} & {*model.config}
    # Other models with one score name it, or were trained as a regression.
    is_unnamed = model.labels == ["label_0"] and not model.config.get("problem_type")
    is_reranker = is_unnamed or (is_marked and len(model.labels) == 1)
    return Choice("rerank" if is_reranker else "text-classification")


def _task_for_media(architecture: str, config: dict[str, Any]) -> str | None:
    if architecture.endswith("ForSequenceClassification") and "conv_dim" in config:
        return "audio-classification"
    if architecture.endswith("ForConditionalGeneration") and "vision_config" in config:
        return "image-text-to-text"
    is_still_image = "num_channels" in config and not {"num_frames", "vocab_size"} & {*config}
    return "image-feature-extraction" if architecture.endswith("Model") and is_still_image else None
