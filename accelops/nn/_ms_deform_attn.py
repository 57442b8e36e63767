import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core.options import check_tensor, count
from ..ops._ms_deform_attn import check_starts, ms_deform_attn
from ._deformable import predict, reset_projections


class MSDeformAttn(nn.Module):
    """Deformable DETR's layer. It loads that model's checkpoints, and predicts its locations in float32.

    >>> query, points, value = torch.ones(1, 5, 16), torch.rand(1, 5, 2, 2), torch.ones(1, 20, 16)
    >>> MSDeformAttn(16, n_levels=2, n_heads=2)(query, points, value, [(4, 4), (2, 2)]).shape
    torch.Size([1, 5, 16])
    """

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__()
        self.d_model, self.n_heads = count("d_model", d_model), count("n_heads", n_heads)
        self.n_levels, self.n_points = count("n_levels", n_levels), count("n_points", n_points)
        if d_model % n_heads:
            raise ValueError(f"n_heads is {n_heads}; pass a divisor of d_model, {d_model}")
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Each head starts with a direction of its own, and its points 1, 2, 3... pixels along that."""
        for parameter in self.sampling_offsets.weight, *self.attention_weights.parameters():
            parameter.zero_()
        angles = torch.arange(self.n_heads, dtype=torch.float32).view(-1, 1, 1, 1) * (math.tau / self.n_heads)
        rays = torch.cat([angles.cos(), angles.sin()], 3)
        starts = rays / rays.abs().amax(3, keepdim=True) * torch.arange(1, self.n_points + 1)[:, None]
        self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2).copy_(starts)
        reset_projections(self.value_proj, self.output_proj)

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | Sequence[Sequence[int]],
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """From `query (N, Q, d_model)` to the same shape.

        Args:
            reference_points: `(N, Q, n_levels, 2)` as (x, y) from 0 to 1; or 4, for boxes with a width and a height.
            input_flatten: `(N, S, d_model)`, with the levels' pixels one after another.
            input_spatial_shapes: each level's `(H, W)`.
            input_level_start_index: it follows from the shapes.
            input_padding_mask: `(N, S)`, true for padding.
        """
        self._check(query, reference_points, input_flatten, input_spatial_shapes)
        check_starts(input_spatial_shapes, input_level_start_index)
        batch, queries, _ = query.shape
        heads, levels, points = self.n_heads, self.n_levels, self.n_points
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        weights = self.attention_weights(query).reshape(batch, queries, heads, levels * points).softmax(3)
        offsets = predict(self.sampling_offsets, query).reshape(batch, queries, heads, levels, points, 2)
        references = reference_points.to(offsets.dtype)[:, :, None, :, None]
        if references.shape[5] == 4:
            locations = references[..., :2] + offsets / points * references[..., 2:] * 0.5
        elif isinstance(input_spatial_shapes, Tensor):
            locations = references + offsets / input_spatial_shapes.to(offsets.device).flip(1)[:, None]
        else:  # A copy from the host would wait, and could not be captured in a graph.
            sides = [offsets.new_full((1,), side) for level in input_spatial_shapes for side in level[::-1]]
            locations = references + offsets / torch.cat(sides).view(levels, 1, 2)
        value = value.reshape(*value.shape[:2], heads, self.d_model // heads)
        weights = weights.reshape(batch, queries, heads, levels, points)
        output: Tensor = self.output_proj(ms_deform_attn(value, input_spatial_shapes, locations, weights))
        return output

    def _check(self, query: Tensor, references: Tensor, pixels: Tensor, shapes: Tensor | Sequence[object]) -> None:
        for name, tensor in ("query", query), ("input_flatten", pixels):
            check_tensor(name, tensor)
            if tensor.dim() != 3 or tensor.shape[2] != self.d_model:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass (N, length, {self.d_model})")
        check_tensor("reference_points", references)
        if references.dim() != 4 or references.shape[3] not in (2, 4):
            raise ValueError(
                f"reference_points has shape {tuple(references.shape)}; pass (N, Q, {self.n_levels}, 2 or 4)"
            )
        if len(shapes) != self.n_levels:
            raise ValueError(f"input_spatial_shapes has {len(shapes)} levels; pass n_levels, {self.n_levels}")

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in ("d_model", "n_levels", "n_heads", "n_points"))
