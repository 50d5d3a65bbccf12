"""What a caller can and can't make the transformers runtime open."""

import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import transformers as hf
from PIL import Image

from celeriac.errors import InvalidInput
from celeriac_workers.replica.batcher import Batcher
from celeriac_workers.runtimes.base import Answer, Request
from celeriac_workers.runtimes.transformers import shapes
from celeriac_workers.runtimes.transformers.media import Limits, Media
from celeriac_workers.runtimes.transformers.tasks import TASKS
from tests.runtimes import pipeline_checkpoints as tiny
from tests.runtimes.pipeline_checkpoints import encoded, picture, recording
from tests.runtimes.pipeline_comparison import assert_equals_pipeline, serve
from tests.runtimes.text_fixtures import one_thread  # noqa: F401


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(picture())

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/secret.png"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def secret(tmp_path):
    (file := tmp_path / "secret.png").write_bytes(picture())
    return str(file)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return tiny.save_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return serve(tiny.save_llava(tmp_path_factory.mktemp("llava")), "image-text-to-text")


def test_a_path_or_a_url_that_the_stock_pipeline_would_open_is_refused(vit, server, secret):
    model, stock = serve(vit, "image-classification"), hf.pipeline("image-classification", str(vit))

    for name in (server.url, secret):
        for input in (name, [name], [picture(), name], {"url": name}):
            with pytest.raises(InvalidInput, match="never a path or a URL"):
                model.predict([input], {})
        with pytest.raises(InvalidInput, match="Unknown param 'images'"):
            model.predict([picture()], {"images": name})

    assert server.requests == []
    assert stock(server.url) == stock(secret)
    assert server.requests == ["/secret.png"]


def test_a_chat_names_no_path_or_url_at_any_depth(llava, server, secret):
    text = {"type": "text", "text": "w5"}
    for name in (server.url, secret):
        parts = [
            *({"type": "image", key: name} for key in ("image", "url", "path", "base64")),
            {"type": "image_url", "image_url": {"url": name}},
            {"type": "image", "image": picture(), "url": name},
            {"type": "image", "text": name},
            {"type": "video", "video": name},
        ]
        for part in parts:
            with pytest.raises(InvalidInput, match=r"input\[0\]\.content\[1\]"):
                llava.predict([[{"role": "user", "content": [text, part]}]], {})
        for params in (
            {"processor_kwargs": {"images": [name]}},
            {"generate_kwargs": {"custom_generate": name}},
        ):
            with pytest.raises(InvalidInput, match="Unknown param"):
                llava.predict([[{"role": "user", "content": [text]}]], params)

    assert server.requests == []


def inputs_of(shape, name):
    """Each form that a shape allows, with `name` for its texts and its files."""
    match shape:
        case shapes.OneOf():
            return [input for choice in shape.choices for input in inputs_of(choice, name)]
        case shapes.ListOf():
            return [([it], has_file) for it, has_file in inputs_of(shape.item, name)]
        case shapes.MapOf():
            return [({"a": it}, has_file) for it, has_file in inputs_of(shape.item, name)]
        case shapes.Members():
            least = {key: inputs_of(it, name)[0] for key, it in shape.required.items()}
            return [
                ({k: v for k, (v, _) in members.items()}, any(f for _, f in members.values()))
                for key, member in (shape.required | shape.optional).items()
                for members in (least | {key: form} for form in inputs_of(member, name))
            ]
        case shapes.File():
            return [(name, True)]
    words = (name, 1, "user", "text", "image", "audio", "noul")
    return [(next(filter(shape.fits, words)), False)]


@pytest.mark.parametrize("task", TASKS)
def test_no_task_takes_a_string_in_the_place_of_a_file(task, secret):
    forms = inputs_of(TASKS[task].input, secret)
    refused = []
    for input, _ in forms:
        try:
            TASKS[task].input.read(input, Media(Limits(1, 1)))
            refused.append(False)
        except InvalidInput:
            refused.append(True)

    assert refused == [has_file for _, has_file in forms]
    kind = hf.pipelines.SUPPORTED_TASKS[task]["type"]
    assert any(refused) == (kind != "text")


def test_a_processor_that_opens_what_a_text_names_is_stopped(llava, server, secret, monkeypatch):
    """Idefics's does so, but it can't be loaded without torchvision."""

    def opening(self, images, text, **settings):
        return stock(self, images=hf.image_utils.load_image(text), text="<image>", **settings)

    stock = hf.LlavaProcessor.__call__
    monkeypatch.setattr(hf.LlavaProcessor, "__call__", opening)

    for name in (server.url, secret):
        with pytest.raises(InvalidInput, match="Send a file instead"):
            llava.predict([{"images": picture(), "text": name}], {"max_new_tokens": 1})
    assert server.requests == []


def test_a_playlist_is_not_followed(tmp_path, server):
    model = serve(tiny.save_video_classifier(tmp_path), "video-classification")
    (tmp_path / "private.mp4").write_bytes(tiny.video(2))
    playlists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}\n#EXT-X-ENDLIST",
        "list.ffconcat": "ffconcat version 1.0\nfile private.mp4\n",
    }

    for name, text in playlists.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(InvalidInput, match="not a video"):
            model.predict([tmp_path / name], {})
    assert server.requests == []


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + picture()[24:29]
    return picture()[:12] + header + struct.pack(">I", zlib.crc32(header)) + picture()[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_fails_alone(vit, tmp_path):
    with (huge := tmp_path / "huge").open("wb") as file:
        file.truncate(2**30)
    bad = {
        "not an image": b"<html>",
        "in one of JPEG": encoded(Image.new("RGB", (8, 8)), "EPS"),
        "damaged": picture(64, 64, "JPEG")[:-900],
        "50,000,000 pixels": png_that_claims(10_000, 10_000),
        "too many pixels": png_that_claims(100_000, 100_000),
        "at most 100 times": encoded(Image.new("1", (1, 60_000))),
        "200 MiB": huge,
    }
    (good := tmp_path / "good").write_bytes(picture())
    engine = Batcher(serve(vit, "image-classification"), 32)
    engine.join([Request(id, input, {}) for id, input in (bad | {"good": good}).items()])

    results = {}
    while len(engine):
        results |= {result.id: result for result in engine.step()}

    assert isinstance(results["good"], Answer)
    for said in bad:
        assert isinstance(results[said].error, InvalidInput)
        assert said in str(results[said].error)


def test_the_pixel_limit_is_for_a_whole_job(vit):
    model = serve(vit, "image-classification", max_pixels=500)

    assert len(model.predict([picture(20, 20), picture(20, 20)], {})) == 2
    with pytest.raises(InvalidInput, match=r"options\.max_pixels"):
        model.predict([[picture(20, 20), picture(20, 20)]], {})


def test_images_as_people_save_them_get_the_pipelines_answer(vit):
    turned = Image.Exif()
    turned[0x0112] = 6
    noise = Image.effect_mandelbrot((30, 20), (-2, -1, 1, 1), 50)
    images = [
        *(picture(format=format, exif=turned) for format in ("JPEG", "TIFF", "WEBP", "AVIF")),
        *(encoded(noise.convert(mode)) for mode in ("L", "P", "RGBA", "1")),
        encoded(noise.convert("CMYK"), "JPEG"),
    ]

    assert assert_equals_pipeline(vit, "image-classification", images, {}) == [9]


def test_an_image_with_more_pages_says_that_they_were_left_out(vit):
    pages = picture(format="TIFF", save_all=True, append_images=[Image.new("RGB", (8, 8))])

    answers = serve(vit, "image-classification").predict([pages, picture(format="GIF")], {})

    assert [answer.warnings for answer in answers] == [["input_truncated"], []]


@pytest.mark.parametrize(
    ("input", "said"),
    [
        (b"<html>", "not a recording"),
        (recording(2.5), r"limit of 2 s \(options.max_duration_s\)"),
        (recording(0.01), "shorter than"),
    ],
    ids=["broken", "long", "short"],
)
def test_a_bad_recording_is_refused(tmp_path, input, said):
    model = serve(tiny.save_audio_classifier(tmp_path), "audio-classification", max_duration_s=2)

    with pytest.raises(InvalidInput, match=said):
        model.predict([input], {})


def test_a_recording_past_the_models_window_gets_the_warning(tmp_path):
    shape = {"encoder_layers": 1, "encoder_ffn_dim": 8, "d_model": 12, "max_source_positions": 50}
    extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    tiny.save_model(
        tmp_path, hf.WhisperForAudioClassification, hf.WhisperConfig(**shape), extractor
    )

    answers = serve(tmp_path, "audio-classification").predict([recording(1), recording(1.1)], {})

    assert [answer.warnings for answer in answers] == [[], ["input_truncated"]]
