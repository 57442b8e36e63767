import math
import uuid
from typing import Any

import torch
from torch import Tensor, nn

from .._core.options import check_tensor, count, flag, real
from ..ops._dynamic_conv1d import op

State = dict[str, Any]


def own_state() -> State:
    """What no two layers share: the key of their past, and their last weights, in a list that is quick to assign."""
    return {"_state_key": uuid.uuid4().hex, "_last_weight": [None]}


class _OverTime(nn.Module):
    """What both layers do with their weights: normalise them, drop some, and convolve, in one go or step by step."""

    _state_key: str
    _last_weight: list[Tensor | None]

    def __init__(
        self,
        input_size: int,
        kernel_size: int,
        padding_l: int | None,
        weight_softmax: bool,
        num_heads: int,
        weight_dropout: float,
    ) -> None:
        super().__init__()
        self.input_size, self.num_heads = count("input_size", input_size), count("num_heads", num_heads)
        if input_size % num_heads:
            raise ValueError(f"num_heads is {num_heads}; pass a divisor of input_size, {input_size}")
        self.kernel_size = count("kernel_size", kernel_size)
        last = self.kernel_size - 1
        self.padding_l = last if padding_l is None else count("padding_l", padding_l, 0, last)
        self.weight_softmax = flag("weight_softmax", weight_softmax)
        if not 0 <= real("weight_dropout", weight_dropout) <= 1:
            raise ValueError(f"weight_dropout is {weight_dropout}; pass a probability from 0 to 1")
        self.weight_dropout_module = nn.Dropout(weight_dropout)
        vars(self).update(own_state())

    def __setstate__(self, state: State) -> None:
        """A copy of a layer is another layer, with a past of its own."""
        super().__setstate__(state | own_state())  # type: ignore[no-untyped-call]

    def reorder_incremental_state(self, incremental_state: State | None, new_order: Tensor) -> None:
        """Make beam `i` continue what was beam `new_order[i]`. Beams may be repeated or dropped."""
        if (past := self._past(incremental_state)) is not None:
            self._remember(incremental_state, past.index_select(1, new_order))

    def _past(self, state: State | None) -> Tensor | None:
        return state[self._state_key]["input_buffer"] if state and self._state_key in state else None

    def _remember(self, state: Any, past: Tensor) -> None:
        state[self._state_key] = {"input_buffer": past}

    def _check(self, x: Tensor, state: State | None) -> Tensor | None:
        """The steps before `x` that the state holds."""
        check_tensor("x", x)
        if x.dim() != 3 or x.shape[2] != self.input_size:
            raise ValueError(f"x has shape {tuple(x.shape)}; pass (T, B, {self.input_size})")
        if state is not None and self.padding_l != self.kernel_size - 1:
            raise ValueError(
                f"padding_l is {self.padding_l}, which reads steps that are yet to come; "
                f"incremental_state needs a causal layer, with padding_l={self.kernel_size - 1}"
            )
        past = self._past(state)
        if past is not None and past.shape[1] != x.shape[1]:
            raise ValueError(
                f"x has a batch of {x.shape[1]} but incremental_state has {past.shape[1]}; "
                "call reorder_incremental_state first, or start a new dict"
            )
        return past

    def _normalised(self, weight: Tensor) -> Tensor:
        weight = weight.softmax(-1) if self.weight_softmax else weight
        dropout = self.weight_dropout_module
        idle = not dropout.p or (type(dropout) is nn.Dropout and not dropout.training)  # fairseq's may stay on
        return weight if idle else dropout(weight)

    def _convolve(
        self, x: Tensor, past: Tensor | None, state: State | None, weight: Tensor, bias: Tensor | None, shared: bool
    ) -> Tensor:
        window = x if past is None else torch.cat([past, x])
        output = op(window, weight, (self.padding_l, 0 if past is None else past.shape[0], shared))
        if state is not None:
            tail = window[max(window.shape[0] - self.padding_l, 0) :]
            # A view would keep a long chunk alive, or see the caller's edits to `x`.
            self._remember(state, tail.clone() if past is None or x.shape[0] > 1 else tail)
        return output if bias is None else output + bias.to(output.dtype)

    def extra_repr(self) -> str:
        names = "input_size", "kernel_size", "padding_l", "num_heads", "weight_softmax"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


class DynamicconvLayer(_OverTime):
    """fairseq's dynamic convolution, from `(T, B, input_size)` to the same shape. It loads fairseq's checkpoints.

    A linear map of the query predicts `kernel_size` weights for each head and position. `padding_l=None` is causal.
    `bias` belongs to that map, and `conv_bias` is added to the output. With `renorm_padding`, the softmax is over the
    taps inside the sequence only.

    >>> DynamicconvLayer(8, kernel_size=3, num_heads=2)(torch.ones(10, 1, 8)).shape
    torch.Size([10, 1, 8])
    """

    def __init__(
        self,
        input_size: int,
        kernel_size: int = 1,
        padding_l: int | None = None,
        weight_softmax: bool = False,
        num_heads: int = 1,
        weight_dropout: float = 0.0,
        bias: bool = False,
        renorm_padding: bool = False,
        conv_bias: bool = False,
        query_size: int | None = None,
    ) -> None:
        super().__init__(input_size, kernel_size, padding_l, weight_softmax, num_heads, weight_dropout)
        self.query_size = self.input_size if query_size is None else count("query_size", query_size)
        self.renorm_padding = flag("renorm_padding", renorm_padding)
        self.weight_linear = nn.Linear(self.query_size, self.num_heads * self.kernel_size, flag("bias", bias))
        self.conv_bias = nn.Parameter(torch.empty(input_size)) if flag("conv_bias", conv_bias) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight_linear.weight)
        for bias in self.weight_linear.bias, self.conv_bias:
            if bias is not None:
                nn.init.zeros_(bias)

    def __getstate__(self) -> State:
        return {**super().__getstate__(), "_last_weight": [None]}  # type: ignore[no-untyped-call]

    @property
    def filters(self) -> Tensor | None:
        """The last call's weights, detached, as `(B, H, K, T)`."""
        (weight,) = self._last_weight
        return None if weight is None else weight.permute(1, 2, 3, 0)

    def forward(
        self, x: Tensor, incremental_state: State | None = None, query: Tensor | None = None, unfold: bool | None = None
    ) -> Tensor:
        """With a dict as `incremental_state`, `x` continues the steps of the calls before. `unfold` changes nothing."""
        past = self._check(x, incremental_state)
        steps, batch, _ = x.shape
        if query is None and self.query_size != self.input_size:
            raise ValueError(f"query is None; pass ({steps}, {batch}, {self.query_size}), as query_size is not x's")
        if query is not None:
            check_tensor("query", query)
            if query.shape != (steps, batch, self.query_size):
                raise ValueError(f"query has shape {tuple(query.shape)}; pass ({steps}, {batch}, {self.query_size})")
        weight = self.weight_linear(x if query is None else query).view(steps, batch, self.num_heads, self.kernel_size)
        if self.weight_softmax and self.renorm_padding:
            weight = self._without_padding(weight, 0 if past is None else past.shape[0])
        weight = self._normalised(weight)
        if not torch.compiler.is_exporting():
            self._last_weight[0] = weight.detach() if weight.requires_grad else weight
        return self._convolve(x, past, incremental_state, weight, self.conv_bias, shared=False)

    def _without_padding(self, weight: Tensor, history: int) -> Tensor:
        steps, device = weight.shape[0], weight.device
        reads = torch.arange(steps, device=device)[:, None] + torch.arange(self.kernel_size, device=device)
        outside = (reads < self.padding_l - history) | (reads >= self.padding_l + steps)
        return weight.masked_fill(outside[:, None, None], -math.inf)

    def extra_repr(self) -> str:
        own = f"renorm_padding={self.renorm_padding}, conv_bias={self.conv_bias is not None}"
        return f"{super().extra_repr()}, {own}"


class LightconvLayer(_OverTime):
    """fairseq's lightweight convolution: `DynamicconvLayer` with one learned `(H, 1, K)` weight for all positions."""

    def __init__(
        self,
        input_size: int,
        kernel_size: int = 1,
        padding_l: int | None = None,
        weight_softmax: bool = False,
        num_heads: int = 1,
        weight_dropout: float = 0.0,
        bias: bool = False,
    ) -> None:
        super().__init__(input_size, kernel_size, padding_l, weight_softmax, num_heads, weight_dropout)
        self.weight = nn.Parameter(torch.empty(num_heads, 1, kernel_size))
        self.bias = nn.Parameter(torch.empty(input_size)) if flag("bias", bias) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: object, **kwargs: object) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if isinstance(weight, Tensor) and weight.dim() == 2 < self.weight.dim():  # as fairseq's CUDA layer saves it
            state_dict[f"{prefix}weight"] = weight[:, None]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: Tensor, incremental_state: State | None = None, unfold: bool | None = None) -> Tensor:
        """With a dict as `incremental_state`, `x` continues the steps of the calls before. `unfold` changes nothing."""
        past = self._check(x, incremental_state)
        weight = self._normalised(self.weight.view(1, 1, self.num_heads, self.kernel_size))
        return self._convolve(x, past, incremental_state, weight, self.bias, shared=True)
