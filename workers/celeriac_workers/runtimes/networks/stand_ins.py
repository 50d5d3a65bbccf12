"""Put the CPU's linear kernel into a stock model that no family here covers."""

import logging
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from celeriac_workers.kernels.interface import Backend, Dense
from celeriac_workers.runtimes.networks.blocks import is_linear, side_by_side
from celeriac_workers.runtimes.networks.choice import Backends

logger = logging.getLogger(__name__)


class KernelLinear(nn.Module):
    def __init__(self, stock: Any, backend: Backend) -> None:
        super().__init__()
        weight, self.bias = side_by_side([stock])
        self.out_features, self.in_features = weight.shape
        # Models read their layers' shapes and dtypes. This has both, and takes no memory.
        self.weight = weight.new_full((), math.nan).expand(stock.weight.shape)
        self._linear = backend.linear(Dense(weight, self.bias))

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.in_features).contiguous()
        return self._linear(rows).view(*hidden.shape[:-1], self.out_features)


def replace_linears(model: Any, backends: Backends, sample_output: Callable[[], Tensor]) -> None:
    """Undoes it unless the model's output stays the same."""
    if backends.cpu is None:
        return
    expected = sample_output()
    originals = {name: module for name, module in model.named_modules() if is_linear(module)}
    try:
        for name, module in originals.items():
            model.set_submodule(name, KernelLinear(module, backends.cpu))
        backends.check(sample_output(), expected)
    except Exception as error:
        # The stock layers have just run, so whatever went wrong, they are the way out.
        logger.warning("The linear layers stay torch's own, in float32: %s.", error)
        for name, module in originals.items():
            model.set_submodule(name, module)
    else:
        logger.info("The linear layers run on %s.", backends.cpu.name)
