"""The transformers runtime gives what the stock pipeline gives, or refuses."""

import json
from functools import partial

import pytest
import transformers as hf
from transformers.pipelines import SUPPORTED_TASKS

from celeriac.errors import ConfigError, InvalidInput
from celeriac_workers.runtimes.base import Setup
from celeriac_workers.runtimes.transformers import load
from celeriac_workers.runtimes.transformers.tasks import TASKS
from tests.runtimes import pipeline_checkpoints as tiny
from tests.runtimes.pipeline_checkpoints import picture, recording, save_text
from tests.runtimes.pipeline_comparison import (
    assert_equals_pipeline,
    assert_same,
    outputs_of,
    serve,
)
from tests.runtimes.text_fixtures import one_thread, pretrained  # noqa: F401
from tests.runtimes.tiny_checkpoints import POSITIONS, sentence

TAGGER = partial(save_text, model_class=hf.AutoModelForTokenClassification, num_labels=5)
CLASSIFIER = partial(save_text, model_class=hf.AutoModelForSequenceClassification, **tiny.NLI)
MASKED = partial(save_text, model_class=hf.AutoModelForMaskedLM)
ENCODER = partial(save_text, model_class=hf.AutoModel)

TEXTS = [sentence(5), sentence(9), sentence(5, seed=1)]
MASKS = ["w5 w63", "w63 w7 w8 w63", ["w9 w63"]]
PICTURES = [picture(32, 32), picture(64, 32), picture(32, 32, "JPEG")]
LABELS = {"candidate_labels": ["w7", "w8 w9"], "hypothesis_template": "w4 {}"}
PAIR = {"text": "w5", "text_pair": "w6 w7"}
TABLE = {"table": {"w5": ["w6", "w7"]}, "query": "w8"}
DOCUMENT = {"question": "w5", "word_boxes": [["w6", [0, 0, 9, 9]], ["w7", [9, 0, 20, 9]]]}
SHORT = {"max_new_tokens": 4}
QUESTION = [{"type": "image", "image": PICTURES[0]}, {"type": "text", "text": "w5"}]


@pytest.mark.parametrize(
    ("task", "save", "inputs", "params", "sizes"),
    [
        ("token-classification", TAGGER, [*TEXTS, TEXTS[:2]], {}, [5]),
        ("ner", TAGGER, [sentence(200)], {"aggregation_strategy": "simple", "stride": 8}, [2]),
        ("ner", TAGGER, [["w5", "w6"], [["w7"], ["w8"]]], {"is_split_into_words": True}, [3]),
        ("zero-shot-classification", CLASSIFIER, TEXTS, LABELS, [6]),
        ("text-classification", CLASSIFIER, [*TEXTS, PAIR, [PAIR, "w8"]], {}, [6]),
        ("text-classification", CLASSIFIER, TEXTS, {"top_k": None}, [3]),
        ("fill-mask", MASKED, MASKS, {"top_k": 2, "targets": ["w8", "w9", "w10"]}, [3]),
        ("feature-extraction", ENCODER, TEXTS, {}, [2, 1]),
        ("ner", partial(TAGGER, model_type="convbert", embedding_size=32), TEXTS, {}, [2, 1]),
        ("image-classification", tiny.save_vit, [*PICTURES, PICTURES[:2]], {"top_k": 3}, [5]),
        (
            "image-feature-extraction",
            partial(tiny.save_vit, model_class=hf.ViTModel),
            PICTURES,
            {"pool": True},
            [3],
        ),
        ("object-detection", tiny.save_detector, PICTURES, {"threshold": 0}, [2, 1]),
        ("image-segmentation", tiny.save_segmenter, PICTURES, {}, [3]),
        ("depth-estimation", tiny.save_depth_estimator, PICTURES, {}, [2, 1]),
        ("zero-shot-image-classification", tiny.save_clip, PICTURES, LABELS, [3]),
        (
            "audio-classification",
            tiny.save_audio_classifier,
            [recording(0.2), recording(0.3), recording(0.2, seed=1)],
            {},
            [2, 1],
        ),
        (
            "zero-shot-object-detection",
            tiny.save_owl,
            PICTURES,
            {"candidate_labels": ["w7", "w8"]},
            [6],
        ),
        (
            "automatic-speech-recognition",
            tiny.save_transcriber,
            [recording(0.2), recording(2)],
            {"chunk_length_s": 1, "return_timestamps": "word"},
            None,
        ),
        ("text-to-speech", tiny.save_speaker, ["w5"], {}, None),
        ("table-question-answering", tiny.save_table_reader, [TABLE], {}, None),
        ("document-question-answering", tiny.save_document_reader, [DOCUMENT], {}, None),
        (
            "decision",
            tiny.save_decider,
            [{"state": "w7", "questions": {"a": {"type": "noul"}}}],
            {},
            None,
        ),
        (
            "text-generation",
            tiny.save_chat_model,
            ["w5 w6", [{"role": "user", "content": "w7"}]],
            SHORT | {"do_sample": False},
            None,
        ),
        (
            "image-text-to-text",
            tiny.save_llava,
            [
                [{"role": "user", "content": QUESTION}],
                {"images": PICTURES[0], "text": "<image> w5"},
            ],
            SHORT,
            None,
        ),
    ],
)
def test_jobs_share_passes_and_get_the_pipelines_answers(
    tmp_path, task, save, inputs, params, sizes
):
    found = assert_equals_pipeline(save(tmp_path), task, inputs, params)

    assert found == (sizes or [1] * len(found))


def test_real_weights_give_the_pipelines_answers_in_a_shared_pass():
    images = [picture(300, 200), picture(64, 64, "JPEG"), picture(90, 120, "WEBP")]

    sizes = assert_equals_pipeline(
        pretrained("microsoft/resnet-50"), "image-classification", images, {}
    )

    assert sizes == [3]


def test_a_video_gives_the_pipelines_answer_and_says_when_frames_were_left_out(tmp_path):
    folder = tiny.save_video_classifier(tmp_path)
    (file := tmp_path / "long.mp4").write_bytes(tiny.video(5))

    short, long = serve(folder, "video-classification").predict([tiny.video(2), file], {})

    assert_same(long.output, hf.pipeline("video-classification", str(folder))(str(file)), 1e-4)
    assert (short.warnings, long.warnings) == ([], ["input_truncated"])


def test_a_checkpoint_without_a_pooler_gives_features_but_no_random_pooling(tmp_path):
    assert_equals_pipeline(tiny.save_vit(tmp_path), "image-feature-extraction", PICTURES, {})
    with pytest.raises(InvalidInput, match="No pooled output"):
        serve(tmp_path, "image-feature-extraction").predict(PICTURES, {"pool": True})


def test_a_batch_that_the_model_refuses_runs_one_by_one(tmp_path):
    shape = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    folder = CLASSIFIER(tmp_path, model_type="bart", **shape)

    sizes = assert_equals_pipeline(folder, "text-classification", [["w5 w6", "w5 </s>"]], {})

    assert sizes == [2, 1, 1]


def test_a_long_text_is_not_made_to_carry_short_ones_padding(tmp_path):
    texts = [sentence(100), *(sentence(4, seed) for seed in range(5))]

    assert outputs_of(serve(TAGGER(tmp_path), "ner"), texts, {})[1] == [5, 1]


def test_every_task_of_the_library_has_a_description():
    assert TASKS.keys() == SUPPORTED_TASKS.keys()


@pytest.mark.parametrize(
    ("task", "save", "params", "room"),
    [
        ("ner", TAGGER, {}, POSITIONS - 1),
        ("zero-shot-classification", CLASSIFIER, LABELS, POSITIONS - 5),
        ("text-classification", CLASSIFIER, {"truncation": True}, POSITIONS - 1),
    ],
)
def test_only_a_text_that_was_cut_gets_the_warning(tmp_path, task, save, params, room):
    fitting, cut = serve(save(tmp_path), task).predict([sentence(room), sentence(room + 1)], params)

    assert (fitting.warnings, cut.warnings) == ([], ["input_truncated"])


@pytest.mark.parametrize(
    ("task", "save", "input", "params", "said"),
    [
        ("fill-mask", MASKED, f"w63 {sentence(200)}", {}, "202 tokens; this model takes 128"),
        ("fill-mask", MASKED, "w5", {}, "No mask_token"),
        ("fill-mask", MASKED, "w63", {"targets": ["w5 w6"]}, "'w5 w6' is not one token"),
        ("ner", TAGGER, "w5", {"top_k": 1}, "Unknown param 'top_k'"),
        ("ner", TAGGER, "w5", {"delimiter": "-"}, "'delimiter' would be ignored"),
        ("ner", TAGGER, ["w5", 7], {}, r"input\[1\] must be a string"),
        ("text-classification", CLASSIFIER, PAIR | {"title": ""}, {}, "unknown member 'title'"),
        ("zero-shot-classification", CLASSIFIER, "w5", {}, "needs the param 'candidate_labels'"),
        (
            "zero-shot-classification",
            CLASSIFIER,
            "w5",
            LABELS | {"multilabel": True},
            "multi_label",
        ),
        (
            "zero-shot-classification",
            CLASSIFIER,
            "w5",
            LABELS | {"hypothesis_template": "{:999999999}"},
            "no other braces",
        ),
        ("image-segmentation", tiny.save_segmenter, PICTURES[0], {"threshold": 1}, "no thresholds"),
        (
            "table-question-answering",
            tiny.save_table_reader,
            TABLE | {"table": {"w5": ["w6"] * 200}},
            {},
            "Too many rows",
        ),
        (
            "zero-shot-image-classification",
            tiny.save_siglip,
            PICTURES[0],
            {"candidate_labels": [sentence(70)]},
            "reads 64 tokens",
        ),
        ("text-generation", tiny.save_chat_model, "w5", {}, "max_new_tokens is 256"),
        ("text-generation", tiny.save_chat_model, "w5", {"top_p": 0.5}, "needs do_sample"),
    ],
)
def test_what_the_pipeline_would_drop_or_choke_on_is_refused(
    tmp_path, task, save, input, params, said
):
    with pytest.raises(InvalidInput, match=said):
        serve(save(tmp_path), task).predict([input], params)


@pytest.mark.parametrize(
    ("task", "save", "removed", "said"),
    [
        ("ner", ENCODER, None, "lacks weights .* classifier.bias"),
        ("ner", TAGGER, "tokenizer*", "has no tokenizer"),
        ("image-classification", tiny.save_vit, "*processor*", "image processor .* can't be load"),
        ("image-text-to-text", tiny.save_llava, "*processor*", "processor .* can't be loaded"),
        ("object-detection", TAGGER, None, "no bert model for object-detection"),
        ("summarization", TAGGER, None, "'task' must be one of any-to-any, "),
        (None, TAGGER, None, "needs options.task"),
    ],
)
def test_a_checkpoint_that_does_not_suit_its_task_fails_to_load(
    tmp_path, task, save, removed, said
):
    save(tmp_path)
    for file in tmp_path.glob(removed) if removed else ():
        file.unlink()

    with pytest.raises(ConfigError, match=said):
        load(Setup(tmp_path, options={"task": task}))


def test_a_transcribers_language_model_is_not_left_out_in_silence(tmp_path):
    file = tiny.save_transcriber(tmp_path) / "preprocessor_config.json"
    settings = json.loads(file.read_text()) | {"processor_class": "Wav2Vec2ProcessorWithLM"}
    file.write_text(json.dumps(settings))

    with pytest.raises(ConfigError, match="n-gram"):
        serve(tmp_path, "automatic-speech-recognition")


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}},
        {"custom_pipelines": {"token-classification": {"impl": "own.Pipeline"}}},
    ],
)
def test_a_checkpoints_own_code_is_never_run(tmp_path, settings):
    config = TAGGER(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    with pytest.raises(ConfigError, match="code"):
        serve(tmp_path, "ner")
    assert not (tmp_path / "ran").exists()
