"""Read and write a `View`: with any strides, 64-bit offsets, and nothing beyond its shape.

An index has an entry for each axis. The entries broadcast together, and are never negative.
"""

import triton
import triton.language as tl


@triton.jit
def load(view, index, where=True):
    """Elements that are outside, or not wanted, read as 0."""
    pointers, inside = _locate(view, index, where)
    return tl.load(pointers, inside, 0)


@triton.jit
def load_wide(view, index):
    return load(view, index).to(tl.float32)


@triton.jit
def store(view, index, values, where=True):
    pointers, inside = _locate(view, index, where)
    tl.store(pointers, values.to(view.pointer.dtype.element_ty), inside)


@triton.jit
def _locate(view, index, where):
    pointers, inside = view.pointer, tl.cast(where, tl.int1)
    for axis in tl.static_range(len(index)):
        pointers = pointers + tl.cast(index[axis], tl.int64) * view.strides[axis]
        inside = inside & (index[axis] < view.shape[axis])
    return tl.broadcast(pointers, inside != 0)  # The interpreter makes integers of scalar masks.


@triton.jit
def own_block(AXIS: tl.constexpr, SIZE: tl.constexpr):
    """Return this program's indices along an axis of the grid."""
    return tl.program_id(AXIS).to(tl.int64) * SIZE + tl.arange(0, SIZE)
