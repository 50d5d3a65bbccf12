"""The compiled Triton kernel. tests/kernels runs the same cases in its interpreter."""

import pytest
import torch

from tests.kernels.cases import check_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 3e-2)])
def test_attention_matches_torch_on_odd_shapes(dtype, tolerance):
    from celeriac_workers.kernels.gpu import TritonBackend

    for seed in range(12):
        check_attention(TritonBackend(), seed, "cuda", dtype, tolerance)
