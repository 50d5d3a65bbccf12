"""Tiny checkpoints with random weights for transformers' pipelines, and inputs for them."""

import io
import json
import wave

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image

from tests.runtimes.tiny_checkpoints import (
    POSITIONS,
    SHAPE,
    TOKENS,
    WORDS,
    save_decoder,
    save_encoder,
)

RATE = 16_000
VISION = SHAPE | {"image_size": 16, "patch_size": 8}
SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", *"|ABCDE"]
NLI = {"id2label": {0: "no", 1: "entailment"}, "label2id": {"no": 0, "entailment": 1}}
SPEECH = SHAPE | {
    "conv_dim": (8, 8),
    "conv_stride": (10, 8),
    "conv_kernel": (10, 8),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} "
    "{% else %}{% for part in message.content %}{{ part.text or '<image>' }} {% endfor %}"
    "{% endif %}{% endfor %}"
)


def picture(width=24, height=16, format="PNG", **settings):
    pixels = np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)
    return encoded(Image.fromarray(pixels), format, **settings)


def encoded(image, format="PNG", **settings):
    file = io.BytesIO()
    image.save(file, format, **settings)
    return file.getvalue()


def recording(duration_s, seed=0):
    samples = np.random.default_rng(seed).integers(-9000, 9000, int(duration_s * RATE), np.int16)
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(samples.tobytes())
    return file.getvalue()


def video(frame_count):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32)
        for number in range(frame_count):
            pixels = np.full((32, 32, 3), 40 * number + frame_count, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def save_text(folder, model_class, model_type="bert", **config):
    save_encoder(folder, model_class, model_type, **config)
    save_tokenizer(folder, model_max_length=POSITIONS, mask_token="w63")
    return folder


def save_tokenizer(folder, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, **settings)
    tokenizer.save_pretrained(folder)
    return tokenizer


def save_model(folder, model_class, config, processor):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model_class(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def save_vit(folder, model_class=hf.ViTForImageClassification):
    config = hf.ViTConfig(**VISION, num_labels=7)
    return save_model(folder, model_class, config, hf.ViTImageProcessorPil(**SQUARE))


def save_detector(folder):
    """It keeps an image's proportions, so images of two shapes would have to be padded."""
    config = hf.YolosConfig(**VISION | {"image_size": [32, 32]}, num_detection_tokens=4)
    processor = hf.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
    return save_model(folder, hf.YolosForObjectDetection, config, processor)


def save_segmenter(folder):
    config = hf.SegformerConfig(
        num_encoder_blocks=1,
        depths=[1],
        sr_ratios=[1],
        hidden_sizes=[8],
        num_attention_heads=[1],
        decoder_hidden_size=8,
        initializer_range=0.3,
    )
    processor = hf.SegformerImageProcessorPil(**SQUARE)
    return save_model(folder, hf.SegformerForSemanticSegmentation, config, processor)


def save_depth_estimator(folder):
    config = hf.GLPNConfig(hidden_sizes=[8, 8, 16, 16], num_attention_heads=[1] * 4)
    config.update({"decoder_hidden_size": 8, "initializer_range": 0.1})
    return save_model(folder, hf.GLPNForDepthEstimation, config, hf.GLPNImageProcessorPil())


def save_clip(folder):
    save_text(folder, hf.AutoModel)
    config = hf.CLIPConfig(text_config=TOKENS | SHAPE, vision_config=VISION, projection_dim=8)
    return save_model(folder, hf.CLIPModel, config, hf.CLIPImageProcessorPil(**CROPPED))


def save_llava(folder):
    save_decoder(folder, "llama")
    tokenizer = save_tokenizer(folder, extra_special_tokens={"image_token": "<image>"})
    config = hf.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=TOKENS | SHAPE | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.image_token_id,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(**CROPPED),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )
    return save_model(folder, hf.LlavaForConditionalGeneration, config, processor)


def save_audio_classifier(folder):
    config = hf.Wav2Vec2Config(**SPEECH)
    model_class = hf.Wav2Vec2ForSequenceClassification
    return save_model(folder, model_class, config, hf.Wav2Vec2FeatureExtractor())


def save_video_classifier(folder):
    config = hf.VideoMAEConfig(**VISION, num_frames=2)
    processor = hf.VideoMAEImageProcessorPil(**CROPPED)
    return save_model(folder, hf.VideoMAEForVideoClassification, config, processor)


def save_chat_model(folder):
    save_decoder(folder, "llama")
    save_tokenizer(folder, chat_template=CHAT_TEMPLATE)
    return folder


def save_transcriber(folder):
    (folder / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(LETTERS)}))
    hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    config = hf.Wav2Vec2Config(**SPEECH, vocab_size=len(LETTERS))
    return save_model(folder, hf.Wav2Vec2ForCTC, config, hf.Wav2Vec2FeatureExtractor())


def save_speaker(folder):
    save_text(folder, hf.AutoModel)
    config = hf.VitsConfig(
        vocab_size=64,
        hidden_size=8,
        num_hidden_layers=1,
        ffn_dim=8,
        flow_size=8,
        upsample_initial_channel=16,
        noise_scale=0.0,
        noise_scale_duration=0.0,
    )
    return save_model(folder, hf.VitsModel, config, save_tokenizer(folder))


def save_owl(folder):
    save_text(folder, hf.AutoModel)
    config = hf.OwlViTConfig(
        text_config=TOKENS | SHAPE, vision_config=VISION, projection_dim=32, initializer_factor=0.1
    )
    processor = hf.OwlViTImageProcessorPil(**SQUARE)
    return save_model(folder, hf.OwlViTForObjectDetection, config, processor)


def save_table_reader(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[EMPTY]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(words))
    tokenizer = hf.TapasTokenizer(str(folder / "vocab.txt"), model_max_length=POSITIONS)
    config = hf.TapasConfig(**SHAPE, vocab_size=len(words))
    return save_model(folder, hf.TapasForQuestionAnswering, config, tokenizer)


def save_document_reader(folder):
    return save_text(folder, hf.AutoModelForDocumentQuestionAnswering, "layoutlm")


def save_decider(folder):
    save_chat_model(folder)
    (folder / "decision.json").write_text(json.dumps({"labels": {"noul": ["w5", "w6"]}}))
    return folder


def save_siglip(folder):
    save_text(folder, hf.AutoModel)
    config = hf.SiglipConfig(text_config=TOKENS | SHAPE, vision_config=VISION)
    return save_model(folder, hf.SiglipModel, config, hf.SiglipImageProcessorPil(**SQUARE))
