"""The least that a hand-written Triton kernel can cost the host: one allocation and one ordinary launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def _scale_rows(source: tl.tensor, target: tl.tensor, factor: float) -> None:
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(target + at, tl.load(source + at) * factor)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    y = torch.empty_like(x)
    _scale_rows[(len(x),)](x, y, factor)
    return y
