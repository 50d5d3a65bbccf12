"""For each of transformers' tasks: its input, its params, and how its jobs may share a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from celeriac.errors import InvalidInput
from celeriac_workers.runtimes.base import Params
from celeriac_workers.runtimes.text.checks import (
    BOOLEAN,
    Check,
    checked_params,
    integer,
    list_of,
    number,
)
from celeriac_workers.runtimes.transformers.shapes import (
    AUDIO,
    IMAGE,
    INTEGER,
    TEXT,
    VIDEO,
    ListOf,
    MapOf,
    Members,
    OneOf,
    OneOrList,
    Shape,
    word,
)

MAX_PIXELS = 50_000_000
# For tasks that hold a score for each pixel and label, or many frames.
MAX_DENSE_PIXELS = 2048 * 2048
SIGLIP_TOKENS = 64


@dataclass(frozen=True)
class Task:
    input: Shape
    params: Mapping[str, Check] = field(default_factory=dict)
    batching: Literal["padded", "same shape", "none"] = "none"
    required: tuple[str, ...] = ()
    truncates: bool = False
    """Whether its pipeline may cut a text at the tokenizer's limit."""
    max_pixels: int = MAX_PIXELS


def _one_of(*values: Any) -> Check:
    return Check(" or ".join(map(repr, values)), lambda value: value in values)


def _is_template(value: Any) -> bool:
    # A format such as {:999999999} would fill the memory.
    return PHRASE.accepts(value) and value.count("{") == value.count("}") == value.count("{}") == 1


def _is_generate_kwargs(value: Any) -> bool:
    return isinstance(value, dict) and checked_params(value, GENERATION | SPEECH) == value


PHRASE = Check("a string of up to 1000 characters", lambda it: type(it) is str and len(it) <= 1000)
PHRASES = list_of(PHRASE, 256)
FRACTION, TOP_K = number(0, 1), integer(1, 100_000)
SCORES = {"top_k": TOP_K, "function_to_apply": _one_of("softmax", "sigmoid", "none")}
LABELS = {
    "candidate_labels": PHRASES,
    "hypothesis_template": Check("a string with one {} and no other braces", _is_template),
}
SAMPLING = {"temperature": number(0.01, 100), "top_k": TOP_K, "top_p": FRACTION}
GENERATION = SAMPLING | {
    "max_new_tokens": integer(1, 100_000),
    "do_sample": BOOLEAN,
    "num_beams": integer(1, 16),
    "repetition_penalty": number(0.01, 100),
}
SPEECH = {"language": PHRASE, "task": _one_of("transcribe", "translate")}
GENERATE_KWARGS = {"generate_kwargs": Check("an object without nulls", _is_generate_kwargs)}
MULTIMODAL = GENERATE_KWARGS | {
    "max_new_tokens": GENERATION["max_new_tokens"],
    "return_full_text": BOOLEAN,
}
# A pipeline passes over the first of each pair unless it has the second.
NEEDS = {"delimiter": "is_split_into_words", "stride_length_s": "chunk_length_s"}

TEXTS, IMAGES, RECORDINGS = OneOrList(TEXT), OneOrList(IMAGE), OneOrList(AUDIO)
TEXT_PART = Members({"text": TEXT, "type": word("text")})
IMAGE_PART = Members({"image": IMAGE, "type": word("image")})
AUDIO_PART = Members({"audio": AUDIO, "type": word("audio")})
QUESTION = Members(
    {"type": word("noul", "choice", "score")},
    {"instructions": TEXT, "criteria": OneOf(MapOf(TEXT), ListOf(TEXT))},
)


def _chat(content: Shape) -> Shape:
    message = Members({"role": word("system", "user", "assistant"), "content": content})
    return ListOf(message, "a list of messages, each with 'role' and 'content'")


TASKS = {
    "any-to-any": Task(_chat(ListOf(OneOf(TEXT_PART, IMAGE_PART, AUDIO_PART))), MULTIMODAL),
    "audio-classification": Task(RECORDINGS, SCORES, "same shape"),
    "automatic-speech-recognition": Task(
        RECORDINGS,
        GENERATE_KWARGS
        | {
            "chunk_length_s": number(1, 3600),
            "stride_length_s": number(0, 3600),
            "return_timestamps": _one_of(True, "char", "word"),
        },
    ),
    "decision": Task(
        Members({"state": TEXT, "questions": MapOf(QUESTION)}, {"assets": MapOf(IMAGE)})
    ),
    "depth-estimation": Task(IMAGES, {}, "same shape", max_pixels=MAX_DENSE_PIXELS),
    "document-question-answering": Task(
        Members(
            {"question": TEXT},
            {"image": IMAGE, "word_boxes": ListOf(ListOf(OneOf(TEXT, ListOf(INTEGER))))},
        ),
        {"top_k": TOP_K, "max_answer_len": integer(1, 1000), "handle_impossible_answer": BOOLEAN},
    ),
    # Its output would have vectors for the padding.
    "feature-extraction": Task(TEXTS, {"truncation": BOOLEAN}, "same shape", truncates=True),
    "fill-mask": Task(TEXTS, {"top_k": integer(1, 1000), "targets": PHRASES}, "padded"),
    "image-classification": Task(IMAGES, SCORES, "same shape"),
    "image-feature-extraction": Task(IMAGES, {"pool": BOOLEAN}, "same shape"),
    "image-segmentation": Task(
        IMAGES,
        {
            "subtask": _one_of("semantic", "instance", "panoptic"),
            "threshold": FRACTION,
            "mask_threshold": FRACTION,
            "overlap_mask_area_threshold": FRACTION,
        },
        "same shape",
        max_pixels=MAX_DENSE_PIXELS,
    ),
    "image-text-to-text": Task(
        OneOf(
            _chat(ListOf(OneOf(TEXT_PART, IMAGE_PART))), Members({"images": IMAGES, "text": TEXT})
        ),
        MULTIMODAL,
    ),
    "keypoint-matching": Task(ListOf(IMAGE), {"threshold": FRACTION}),
    "mask-generation": Task(
        IMAGE,
        {"pred_iou_thresh": FRACTION, "stability_score_thresh": FRACTION},
        max_pixels=MAX_DENSE_PIXELS,
    ),
    "object-detection": Task(IMAGES, {"threshold": FRACTION}, "same shape"),
    "table-question-answering": Task(Members({"table": MapOf(ListOf(TEXT)), "query": TEXTS})),
    "text-classification": Task(
        OneOrList(OneOf(TEXT, Members({"text": TEXT}, {"text_pair": TEXT}))),
        SCORES | {"truncation": BOOLEAN},
        "padded",
        truncates=True,
    ),
    "text-generation": Task(OneOf(TEXTS, _chat(TEXT)), GENERATION | {"return_full_text": BOOLEAN}),
    "text-to-audio": Task(TEXTS, GENERATE_KWARGS),
    "token-classification": Task(
        OneOf(TEXTS, ListOf(ListOf(TEXT), "a list of lists of words")),
        {
            "aggregation_strategy": _one_of("none", "simple", "first", "average", "max"),
            "ignore_labels": Check("a list of strings", lambda it: it == [] or PHRASES.accepts(it)),
            "stride": integer(0, 100_000),
            "is_split_into_words": BOOLEAN,
            "delimiter": PHRASE,
        },
        "padded",
        truncates=True,
    ),
    "video-classification": Task(VIDEO, SCORES, "same shape", max_pixels=MAX_DENSE_PIXELS),
    "zero-shot-audio-classification": Task(RECORDINGS, LABELS, required=("candidate_labels",)),
    "zero-shot-classification": Task(
        TEXTS, LABELS | {"multi_label": BOOLEAN}, "padded", ("candidate_labels",), truncates=True
    ),
    "zero-shot-image-classification": Task(IMAGES, LABELS, "same shape", ("candidate_labels",)),
    "zero-shot-object-detection": Task(
        IMAGES,
        {"candidate_labels": PHRASES, "threshold": FRACTION, "top_k": TOP_K},
        "same shape",
        ("candidate_labels",),
    ),
}


def pipeline_params(pipe: Any, params: Params) -> Params:
    """The keyword arguments for a pipeline. One that it would pass over is refused."""
    task = TASKS[pipe.task]
    checked = checked_params(params, task.params)
    if missing := [name for name in task.required if name not in checked]:
        raise InvalidInput(f"{pipe.task} needs the param {missing[0]!r}.")
    if ignored := _ignored(pipe, checked):
        raise InvalidInput(f"The param {ignored[0]!r} would be ignored: {ignored[1]}.")
    if pipe.task == "text-classification" and "top_k" in params:
        checked["top_k"] = params["top_k"]  # Null asks for every label.
    if pipe.task == "table-question-answering":
        checked["truncation"] = False  # It would drop the rows that don't fit.
    return checked


def _ignored(pipe: Any, params: Params) -> tuple[str, str] | None:
    """A param that this model has no use for, and the reason."""
    for name, needed in NEEDS.items():
        if name in params and not params.get(needed):
            return name, f"it needs {needed}"
    if "generate_kwargs" in params and not pipe.model.can_generate():
        return "generate_kwargs", "this model does not generate"
    generation = params if pipe.task == "text-generation" else params.get("generate_kwargs", {})
    if not generation.get("do_sample") and (names := generation.keys() & SAMPLING):
        return min(names), "it needs do_sample"
    for target in params.get("targets", ()):
        tokenizer = pipe.tokenizer
        is_token = tokenizer.convert_tokens_to_ids(target) not in (None, tokenizer.unk_token_id)
        tokens = tokenizer.tokenize(target)
        if not is_token and (len(tokens) != 1 or tokens == [tokenizer.unk_token]):
            return "targets", f"{target!r} is not one token of this model"
    if "siglip" in pipe.model.config.model_type:
        template = params.get("hypothesis_template", "This is a photo of {}.")
        for label in params.get("candidate_labels", ()):
            if len(pipe.tokenizer(template.format(label)).input_ids) > SIGLIP_TOKENS:
                return "candidate_labels", f"this model reads {SIGLIP_TOKENS} tokens of each"
    if pipe.task == "image-segmentation" and (names := params.keys() - {"subtask"}):
        kinds = [params["subtask"]] if "subtask" in params else ["panoptic", "instance"]
        finishers = (f"post_process_{kind}_segmentation" for kind in kinds if kind != "semantic")
        if not any(hasattr(pipe.image_processor, finisher) for finisher in finishers):
            return min(names), "semantic segmentation has no thresholds"
    return None
