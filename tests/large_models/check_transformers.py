"""The transformers runtime against the stock pipelines, on real weights. It downloads 3 GB.

Run it by name: pytest tests/large_models/check_transformers.py
"""

import json
import re
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_sample_images

from tests.runtimes.pipeline_checkpoints import encoded, recording
from tests.runtimes.pipeline_comparison import assert_equals_pipeline
from tests.runtimes.text_fixtures import pretrained

TEXTS = [
    "Marie Curie was born in Warsaw.",
    "Siemens opened a plant near Lyon, and its shares rose.",
    "Oslo is cold.",
]
TEMPLE, FLOWER = map(Image.fromarray, load_sample_images().images)
PHOTOS = [encoded(TEMPLE, "JPEG"), encoded(FLOWER.crop((100, 0, 500, 427))), encoded(FLOWER)]
LABELS = {"candidate_labels": ["science", "business", "weather"]}
MASKS = ["Paris is the [MASK] of France.", "A [MASK] barks."]


@pytest.mark.parametrize(
    ("name", "task", "inputs", "params", "largest_pass"),
    [
        ("dslim/bert-base-NER", "ner", TEXTS, {"aggregation_strategy": "simple"}, 3),
        ("facebook/bart-large-mnli", "zero-shot-classification", TEXTS, LABELS, 9),
        ("distilbert/distilbert-base-uncased", "fill-mask", MASKS, {}, 2),
        ("google/vit-base-patch16-224", "image-classification", PHOTOS, {}, 3),
        ("facebook/dinov2-small", "image-feature-extraction", PHOTOS, {"pool": True}, 3),
        (
            "facebook/wav2vec2-base-960h",
            "automatic-speech-recognition",
            [recording(1), recording(2)],
            {"return_timestamps": "word"},
            1,
        ),
    ],
)
def test_jobs_in_one_batch_get_the_pipelines_answers(name, task, inputs, params, largest_pass):
    assert max(assert_equals_pipeline(pretrained(name), task, inputs, params)) == largest_pass


def as_transformers_resnet(name):
    """DETR's checkpoint has timm's names for its backbone, and timm needs torchvision."""
    for old, new in [
        (r"model\.conv1", "model.embedder.embedder.convolution"),
        (r"model\.bn1", "model.embedder.embedder.normalization"),
        (r"layer(\d)\.", lambda it: f"encoder.stages.{int(it[1]) - 1}.layers."),
        (r"\.conv(\d)", lambda it: f".layer.{int(it[1]) - 1}.convolution"),
        (r"\.bn(\d)", lambda it: f".layer.{int(it[1]) - 1}.normalization"),
        (r"downsample\.0", "shortcut.convolution"),
        (r"downsample\.1", "shortcut.normalization"),
    ]:
        name = re.sub(old, new, name)
    return name


def test_photos_of_two_shapes_get_the_pipelines_boxes(tmp_path):
    source = pretrained("facebook/detr-resnet-50")
    weights = load_file(source / "model.safetensors")
    renamed = {as_transformers_resnet(name): value for name, value in weights.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    backbone = {"model_type": "resnet", "out_features": ["stage4"]}
    config = json.loads((source / "config.json").read_text())
    config |= {"backbone": None, "use_timm_backbone": False, "backbone_config": backbone}
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(source / "preprocessor_config.json", tmp_path)

    assert assert_equals_pipeline(tmp_path, "object-detection", PHOTOS, {"threshold": 0.05}) == [
        2,
        1,
    ]
