"""How a network's heavy products (convolutions, wide linear layers, attention) are computed.

The consistency loss is a difference between two nearly equal passes, smaller than bfloat16's rounding. `Primary` and
`Delta` keep it all the same. The second pass never computes W·x afresh: it takes the first pass's result, rounding
error included, and adds W·(its input − the first pass's input). The rounding error is common to both and cancels, and
the small term is rounded relative to its own size. Everything between products stays float32. This is the true
difference at any gap, not a first-order tangent, and no layer needs a derivative rule.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of input, weight and bias; linear in the first two


def _plus_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    """Added as if by row, so that its gradient starts from sums over pixels, which other gradients need too."""
    if bias is None:
        return result
    return result.add_(bias.reshape(-1, *[1] * (result.ndim - 2)).expand(result.shape[0], *[-1] * (result.ndim - 1)))


class Exact:
    """Everything in the precision of the input."""

    def product(self, apply: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return apply(x, weight, bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v)

    def for_second_pass(self, same_weights: bool) -> "Exact":
        """The arithmetic for a second pass through the same layers, in the same order."""
        return self


class Rounded(Exact):
    """Plain mixed precision."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def product(self, apply: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _plus_bias(apply(x.to(self.dtype), weight.to(self.dtype), None).to(x.dtype), bias)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attend(q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)).to(q.dtype)


class Primary(Exact):
    """Low-precision products that a second pass can build on."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tape: list[tuple[Tensor, ...]] = []

    def product(self, apply: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rounded_x = x.to(self.dtype)
        rounded_weight = weight.to(self.dtype)
        result = apply(rounded_x, rounded_weight, None)
        self.tape.append((x, weight, rounded_x, rounded_weight, result))
        return _plus_bias(result.to(x.dtype), bias)

    def for_second_pass(self, same_weights: bool) -> Exact:
        return Delta(self, same_weights)


class Delta(Exact):
    """W′x′ = Wx + W′(x′ − x) + (W′ − W)x, with Wx from the primary pass. The last term is a teacher's alone."""

    def __init__(self, primary: Primary, same_weights: bool) -> None:
        self.primary = primary
        self.same_weights = same_weights

    def product(self, apply: Product, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.primary.dtype
        first_x, first_weight, rounded_x, rounded_weight, first_result = self.primary.tape.pop(0)
        own_weight = rounded_weight if self.same_weights else weight.to(dtype)
        change = apply((x - first_x).to(dtype), own_weight, None).to(x.dtype)
        if not self.same_weights:
            change = change.add_(apply(rounded_x, (weight - first_weight).to(dtype), None))
        return _plus_bias(change.add_(first_result), bias)


EXACT = Exact()


def arithmetic_for(precision: str, passes: int) -> Exact:
    """The arithmetic of the first of so many passes. A lone pass has no residual to keep."""
    if precision == "float32":
        return EXACT
    if precision == "paired" and passes == 2:
        return Primary(torch.bfloat16)
    return Rounded(torch.float16 if precision == "float16" else torch.bfloat16)
