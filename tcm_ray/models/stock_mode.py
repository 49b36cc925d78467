"""Gives a module of stock layers our precision and our dropout, from outside, by intercepting torch's functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tcm_ray.errors import TcmError
from tcm_ray.models.dropout import Dropout, ElementCodes, mask
from tcm_ray.models.precision import EXACT, Exact
from tcm_ray.runtime import torch_internals

_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
# Layers from and to pixels cost little, and with ε prediction the last one's rounding is multiplied by t.
_LEAST_CHANNELS = 8
_CHANNEL_DROPOUTS = (F.dropout1d, F.dropout2d, F.dropout3d)


class StockMode(TorchFunctionMode):
    """One pass. A second pass names the first as `primary`, and must go through the same layers in the same order.

    Products with a weight that is computed, and not a parameter, stay in float32, which is always right.
    """

    def __init__(
        self,
        arithmetic: Exact,
        dropout: Dropout | None,
        codes: ElementCodes,
        names: dict[int, str],
        primary: Any = None,
    ) -> None:
        super().__init__()
        self.products: list[tuple[str, torch.Size]] = []
        self.masks: dict[tuple[int, tuple[int, ...], float], Tensor] = primary.masks if primary else {}
        self._arithmetic = arithmetic
        self._dropout = dropout
        self._codes = codes
        self._names = names  # of the parameters, by id
        self._primary = primary
        self._dropouts = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._arithmetic is not EXACT and (func is F.linear or func in _CONVOLUTIONS):
            return self._product(func, *args, **kwargs)
        if self._dropout and (func is F.dropout or func in _CHANNEL_DROPOUTS):
            return self._drop(func is not F.dropout, *args, **kwargs)
        if self._dropout and func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func is F.multi_head_attention_forward and torch_internals.redispatch:
            with self:
                return torch_internals.redispatch(func, types, args, kwargs)
        result = func(*args, **kwargs)
        if (func is F.batch_norm or func is F.instance_norm) and result.requires_grad:
            # For a lone row, torch 2.16's CPU kernel misreads a gradient whose channels come last.
            result.register_hook(Tensor.contiguous)
        return result

    def _product(
        self, func: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Any = None, *rest: Any, **named: Any
    ) -> Tensor:
        is_linear = func is F.linear
        is_usual = id(weight) in self._names and weight.ndim == (2 if is_linear else input.ndim)
        if not is_usual or min(weight.shape[:2]) < _LEAST_CHANNELS:
            return func(input, weight, bias, *rest, **named)
        self.products.append((self._names[id(weight)], input.shape))
        if self._primary and self._primary.products[len(self.products) - 1 :][:1] != self.products[-1:]:
            raise TcmError(
                f"the backbone's way to {self.products[-1][0]} depends on its input, which paired bfloat16 cannot "
                "follow; use --precision float32"
            )
        # Autograd forbids changing an input in place afterwards, but only where the weight has a gradient.
        x = input if weight.requires_grad or self._primary else input.clone()
        if is_linear:
            result = self._arithmetic.product(func, x.reshape(-1, x.shape[-1]), weight, bias)
            return result.view(*x.shape[:-1], -1)
        return self._arithmetic.product(lambda *operands: func(*operands, *rest, **named), x, weight, bias)

    def _drop(
        self, by_channel: bool, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        assert self._dropout is not None
        rate = p if self._dropout.rate is None else self._dropout.rate
        if not (training and self._dropout.reaches(input.shape[1:])):
            return input
        return self._masked(input, rate, by_channel, inplace)

    def _masked(self, x: Tensor, rate: float, by_channel: bool = False, inplace: bool = False) -> Tensor:
        assert self._dropout is not None
        self._dropouts += 1
        if not rate:
            return x
        rows = len(self._dropout.keys)
        if len(x) % rows:
            raise TcmError("the backbone has dropout on a tensor that does not begin with the batch; use batch_first")
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else tuple(x.shape)
        row = shape[1:] if len(x) == rows and x.ndim > 1 else (math.prod(shape) // rows,)
        key = (self._dropouts, row, rate)
        if key not in self.masks:
            codes = self._codes.of(self._dropouts, row, x.device)
            self.masks[key] = mask(codes, self._dropout.keys, rate) if rate < 1 else x.new_zeros(shape)
        kept = self.masks[key].reshape(shape)
        return x.mul_(kept) if inplace else x * kept

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **named: Any,
    ) -> Tensor:
        """The fused kernel draws its own masks, so with dropout it is asked for the attention weights instead."""
        if not dropout_p:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0, is_causal, **named)
        assert self._dropout is not None
        identity = torch.eye(key.shape[-2], dtype=key.dtype, device=key.device).expand(*key.shape[:-1], -1)
        weights = F.scaled_dot_product_attention(query, key, identity, attn_mask, 0, is_causal, **named)
        if named.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return self._masked(weights, dropout_p if self._dropout.rate is None else self._dropout.rate) @ value
