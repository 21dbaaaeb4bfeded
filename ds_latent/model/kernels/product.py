"""A linear layer's product, arranged for few rows on a processor."""

import torch
from torch import Tensor, nn

# The fastest of those timed with MKL on AMD Zen 3.
_BLOCK = 192
_CACHED_WEIGHTS = 2**16
_OUTPUTS_PER_ROW = 4


def product(inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, with a matrix of [outputs, inputs] in either layout.

    A BLAS repacks the whole matrix for each product, which few rows do not repay. It costs less
    when each thread takes blocks of outputs that stay in its core's cache.
    """
    outputs, width = matrix.shape
    rows = inputs.numel() // width
    size = _BLOCK if outputs >= 4 * _BLOCK else _BLOCK // 2
    count, rest = divmod(outputs, size)
    is_large = matrix.is_cpu and matrix.dtype == torch.float32 and outputs * width > _CACHED_WEIGHTS
    has_few_rows = 0 < rows <= outputs // _OUTPUTS_PER_ROW
    if not (is_large and has_few_rows and count >= torch.get_num_threads()):
        return nn.functional.linear(inputs, matrix, bias)
    across, along = matrix.stride()
    blocks = matrix.as_strided((count, width, size), (size * across, along, across))
    parts = torch.bmm(inputs.reshape(rows, width).expand(count, -1, -1), blocks)
    result = inputs.new_empty(*inputs.shape[:-1], outputs)
    target = result.as_strided(parts.shape, (size, outputs, 1))
    if bias is None:
        target.copy_(parts)
    else:
        torch.add(parts, bias[: count * size].view(count, 1, size), out=target)
    if rest:
        last = None if bias is None else bias[-rest:]
        result[..., -rest:] = nn.functional.linear(inputs, matrix[-rest:], last)
    return result
