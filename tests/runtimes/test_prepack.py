import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from celeriac_workers.runtimes.text.kernels import MklLinear, OneDnnLinear, PackedLinear
from celeriac_workers.runtimes.text.prepack import DECODER_ROWS, prepack, swap_if_equal
from tests.runtimes.text_fixtures import one_thread  # noqa: F401
from tests.runtimes.tiny_checkpoints import save_encoder, save_seq2seq

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
needs_mkl = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="no MKL")
KERNELS = [pytest.param(OneDnnLinear, marks=needs_onednn), pytest.param(MklLinear, marks=needs_mkl)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def t5(tmp_path):
    return AutoModelForSeq2SeqLM.from_pretrained(save_seq2seq(tmp_path, "t5"))


@pytest.fixture
def gpt2(tmp_path):
    folder = save_encoder(tmp_path, AutoModelForCausalLM, "gpt2")
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", [(1,), (7,), (3, 200)])
def test_a_weight_packed_once_serves_any_number_of_rows(kernel, shape):
    layer, hidden = torch.nn.Linear(300, 517), torch.randn(*shape, 300)

    torch.testing.assert_close(kernel(layer)(hidden), layer(hidden))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_a_packed_model_gives_the_same_logits(request, name, kernel):
    model = request.getfixturevalue(name)
    tokens = torch.arange(4, 64).view(3, 20)
    expected = model(tokens, labels=tokens).logits

    assert swap_if_equal(model, kernel)
    assert isinstance(model.lm_head, kernel)
    torch.testing.assert_close(model(tokens, labels=tokens).logits, expected, atol=2e-3, rtol=1e-3)


@needs_onednn
def test_a_kernel_that_disagrees_is_taken_out_again(t5):
    class Skewed(OneDnnLinear):
        def forward(self, hidden):
            return super().forward(hidden) * 1.01

    before = list(t5.modules())

    assert not swap_if_equal(t5, Skewed)
    assert list(t5.modules()) == before


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_model_that_reads_a_weight_itself_keeps_its_layers(t5, kernel):
    t5.decoder.dropout.register_forward_hook(lambda *call: call[2] + t5.lm_head.weight[0])

    assert not swap_if_equal(t5, kernel)


def test_bfloat16_is_left_alone(t5):
    prepack(t5.bfloat16(), DECODER_ROWS)

    assert not any(isinstance(layer, PackedLinear) for layer in t5.modules())


def test_the_probe_leaves_the_thread_count_as_it_was(t5):
    torch.set_num_threads(2)
    prepack(t5, DECODER_ROWS)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    assert threads == 2
