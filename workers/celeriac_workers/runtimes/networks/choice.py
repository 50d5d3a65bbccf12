"""Choose the fastest backend on which a model still gives the stock model's output."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from celeriac_workers.kernels import library
from celeriac_workers.kernels.cpu import CpuBackend
from celeriac_workers.kernels.interface import Backend
from celeriac_workers.kernels.portable import TorchBackend
from celeriac_workers.runtimes.base import Setup, is_out_of_memory
from celeriac_workers.runtimes.networks.blocks import Unsupported

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Of the difference from the stock output, as a share of that output's norm. Rounding stays well
# below these, and a wrong layer gives about 1.
TOLERANCES = {"float32": 1e-3, "int16": 2e-2, "float16": 5e-2, "bfloat16": 0.25}


class Backends:
    """Those that could run one model."""

    def __init__(self, model: Any, setup: Setup) -> None:
        dtype = str(model.dtype).removeprefix("torch.")
        self.cpu = (
            _cpu_kernels(setup.dtype) if (setup.device, dtype) == ("cpu", "float32") else None
        )
        self._is_gpu = model.device.type == "cuda"
        self._tolerance = TOLERANCES["int16" if self.cpu and setup.dtype == "int16" else dtype]
        if setup.dtype == "int16" and not self.cpu:
            level = logging.INFO if self._is_gpu else logging.WARNING
            logger.log(level, "int16 needs the CPU kernels, so this model runs in %s.", dtype)

    def first_that_works(self, attempt: Callable[[Backend], T]) -> T:
        """`attempt` builds something and checks it. Raises `Unsupported` if it never succeeds."""
        for backend in self._fastest_first():
            try:
                built = attempt(backend)
            except Exception as error:
                # The stock model has just run, so whatever went wrong, there is a way out.
                if is_out_of_memory(error):
                    raise
                reason = str(error) if isinstance(error, Unsupported) else repr(error)
                if type(backend) is not TorchBackend:
                    logger.warning("The model can't run on %s: %s.", backend.name, reason)
            else:
                logger.info("The model runs on %s.", backend.name)
                return built
        raise Unsupported(reason)

    def check(self, actual: Tensor, expected: Tensor) -> None:
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error <= self._tolerance:
            raise Unsupported(f"its output differs from transformers' by {error:.2%}")

    def _fastest_first(self) -> Iterator[Backend]:
        if self.cpu:
            yield self.cpu
        if self._is_gpu:
            try:
                from celeriac_workers.kernels.gpu import TritonBackend
            except ImportError as error:
                logger.warning("The GPU's attention kernel needs Triton: %s.", error)
            else:
                yield TritonBackend()
        yield TorchBackend()


def sample_tokens(count: int, vocabulary_size: int) -> list[int]:
    """Varied ones for a check, past the first few, which tend to be special."""
    chance = torch.Generator().manual_seed(count)
    return torch.randint(
        min(4, vocabulary_size - 1), vocabulary_size, (count,), generator=chance
    ).tolist()


def _cpu_kernels(dtype: str) -> CpuBackend | None:
    try:
        names = library.available()
    except OSError as error:
        logger.warning("The CPU kernels can't be loaded, so torch's operators serve: %s", error)
        return None
    if not names:
        logger.warning(
            "The CPU kernels are missing, so torch's slower operators serve. The kernels need "
            "x86-64 Linux with AVX2, and a C++ compiler when Celeriac is installed."
        )
        return None
    return CpuBackend(library.load(names[0]), names[0], int16=dtype == "int16")
