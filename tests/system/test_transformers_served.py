"""A checkpoint with a pipeline, served without a manifest."""

import pytest
import transformers

from celeriac import Client, JobFailed
from tests.runtimes.pipeline_checkpoints import picture, save_vit
from tests.runtimes.pipeline_comparison import assert_same


def test_an_image_comes_as_a_file_or_as_bytes_and_never_by_its_path(stack):
    folder = save_vit(stack.folder / "vit")
    (photo := stack.folder / "photo.jpg").write_bytes(picture(format="JPEG"))
    api = stack.serve(folder).api
    expected = transformers.pipeline("image-classification", str(folder))(str(photo), top_k=2)

    with Client(api.url) as client:
        for input in (photo, photo.read_bytes()):
            assert_same(client.predict("vit", input, params={"top_k": 2}), expected, 1e-4)
        with pytest.raises(JobFailed, match="never a path") as failure:
            client.predict("vit", str(photo))

    assert failure.value.code == "invalid_input"
