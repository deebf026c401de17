"""Products of a weight that an earlier run has computed, for a process that judges again and again.

A product is a function of its operands alone, so it is kept under a hash of their bytes. All else is computed
anew, and a stage's result is the same with or without this.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..backends.deferred import Deferred

KEPT_BYTES = 1 << 30
_DIGEST = "_parity_digest"


def _digest(tensor: Tensor) -> Hashable:
    flat = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    return hashlib.sha256(flat.numpy().data).digest(), tensor.dtype, tensor.shape, tensor.stride()


class KeptProducts:
    def __init__(self) -> None:
        self.is_on = False
        # With the run that last used each, the least recent first.
        self._products: OrderedDict[Hashable, tuple[Tensor, int]] = OrderedDict()
        self._bytes = self._run = 0

    def begin_run(self) -> None:
        self._run += 1

    def mark(self, weight: Tensor, source: Tensor) -> Tensor:
        """`weight` is `source` in some dtype. A weight that a hypothesis makes has no mark, and is not looked up."""
        if self.is_on and source.ndim == 2 and not isinstance(source, Deferred):
            if vars(source).get(_DIGEST, (None, None))[1] != source._version:
                vars(source)[_DIGEST] = _digest(source), source._version
            if weight is not source and not weight._version:
                vars(weight).setdefault(_DIGEST, (vars(source)[_DIGEST][0], 0))
        return weight

    def _keep(self, key: Hashable, product: Tensor) -> None:
        """This run's products stay, or a model that does not fit would lose each one just before its turn."""
        while self._bytes + product.nbytes > KEPT_BYTES:
            oldest = next(iter(self._products), None)
            if oldest is None or self._products[oldest][1] == self._run:
                return
            self._bytes -= self._products.pop(oldest)[0].nbytes
        self._products[key] = product.clone(), self._run
        self._bytes += product.nbytes

    def around(self, linear: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def reusing(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            digest, version = vars(weight).get(_DIGEST, (None, None))
            # Whoever follows the data through torch's calls must see them made.
            if digest is None or version != weight._version or torch._C._len_torch_function_stack():
                return linear(input, weight, bias)
            key = linear, digest, weight.dtype, _digest(input), None if bias is None else _digest(bias)
            if key not in self._products:
                self._keep(key, product := linear(input, weight, bias))
                return product
            self._products[key] = self._products.pop(key)[0], self._run
            return self._products[key][0].clone()

        return reusing


KEPT_PRODUCTS = KeptProducts()
