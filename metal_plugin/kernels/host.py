"""Lets the host read and write the bytes of pages where they lie, as unified memory allows."""

from collections.abc import Iterable

import mlx.core as mx
import numpy as np

# A page as the host sees it: contiguous runs of bytes, which are views and not copies.
HostPage = list[np.ndarray]

# The bits of each type's infinity. Those of a NaN are a larger number.
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80_0000}


def host_bytes(array: mx.array) -> np.ndarray:
    """Wait for an array that is contiguous, and return a flat, writable view of its own bytes."""
    data = np.array(array.view(mx.uint8), copy=False)
    assert data.flags.c_contiguous, "a write to a copy would be lost"
    return data.reshape(-1)


def buffers(pages: Iterable[HostPage]) -> list[memoryview]:
    return [run.data for page in pages for run in page]


def all_finite(data: np.ndarray, dtype: mx.Dtype) -> bool:
    """Return whether bytes hold only finite numbers of this type. This allocates nothing."""
    infinity, sign = _INFINITY[str(dtype).rpartition(".")[2]], 1 << 8 * dtype.size - 1
    positive, negative = (int(data.view(f"{kind}{dtype.size}").max()) for kind in "iu")
    return positive < infinity and negative < sign + infinity
