"""Faster linear layers for a CPU.

Writing a reply reads every weight once for each token, so it is bound by memory and uses int8 weights.
Reading a prompt is bound by arithmetic and uses bfloat16 where the CPU has it. Activations are never
rounded to int8: small models have outliers that it would wreck.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

FEW_ROWS = 6  # up to here the int8 kernel is the quicker one
KERNEL_WIDTH = 32  # it reads rows in whole vectors


def has_fast_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 rows and a bfloat16 scale for each."""
    scales = (weight.abs().amax(1).float() / 127).clamp_min(1e-12).bfloat16()
    return (weight / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8), scales


class FastLinear(nn.Module):
    """Stands in for an `nn.Linear` in float32 inference. Each form of the weights is made when first needed."""

    def __init__(self, linear: nn.Linear, use_bfloat16: bool) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._stored = linear.weight.detach()
        self._use_bfloat16 = use_bfloat16
        self.bias = None if linear.bias is None else linear.bias.detach().float()

    @cached_property
    def weight(self) -> Tensor:
        return self._stored.float()

    @cached_property
    def _int8(self) -> tuple[Tensor, Tensor]:
        return quantise(self._stored)

    @cached_property
    def _packed(self) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(self._stored.bfloat16(), 64)
        return packed

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, self.in_features)
        if rows.shape[0] <= FEW_ROWS:
            outputs = torch._weight_int8pack_mm(rows.bfloat16().contiguous(), *self._int8)
        elif self._use_bfloat16:
            outputs = torch.ops.mkldnn._linear_pointwise(rows.bfloat16(), self._packed, None, "none", [], "")
        else:
            outputs = rows @ self.weight.T
        outputs = outputs.float().view(*inputs.shape[:-1], self.out_features)
        return outputs if self.bias is None else outputs + self.bias


def speed_up_for_cpu(network: nn.Module) -> None:
    """Swap the linear layers, and run the rest in float32, whose attention is the quickest on a CPU."""
    use_bfloat16 = has_fast_bfloat16()
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear and child.in_features % KERNEL_WIDTH == 0:
                setattr(parent, name, FastLinear(child, use_bfloat16))
    network.float()
