"""Cases of convolution, pooling and batch normalisation, with seeded random geometry."""

import functools
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from core_op_cases import ROW, A, B, Case, X, given
from core_programs import random
from popart import popart_exception as PE
from popxl import ops

IMAGES, KERNELS = random(2, 4, 7, 6), random(6, 4, 2, 3)
HALF_IMAGES, HALF_KERNELS = IMAGES.astype(np.float16), KERNELS.astype(np.float16)
CASES = []


def _padded(t, padding, value=0.0):
    """`padding` has the starts of the spatial axes, and then their ends."""
    rank = t.ndim - 2
    shape = [n + a + b for n, a, b in zip(t.shape[2:], padding, padding[rank:])]
    canvas = t.new_full((*t.shape[:2], *shape), value)
    canvas[(..., *(slice(a, a + n) for a, n in zip(padding, t.shape[2:])))] = t
    return canvas


def _conv(t, weight, stride=1, padding=(0, 0, 0, 0), dilation=1, groups=1):
    convolve = getattr(F, f"conv{t.ndim - 2}d")
    operands = _padded(t.double(), padding), weight.double()
    return convolve(*operands, stride=stride, dilation=dilation, groups=groups).to(t.dtype)


def _pool(name, t, kernel_size, stride, padding, dilation):
    """From one strided slice for each element of the kernel, which needs no pool of PyTorch's."""
    canvas, taps = _padded(t, padding, torch.nan), []
    for offsets in itertools.product(*map(range, kernel_size)):
        axes = zip(offsets, kernel_size, stride, dilation, canvas.shape[2:])
        picks = [slice(i * d, n - (k - 1 - i) * d, s) for i, k, s, d, n in axes]
        taps.append(canvas[(..., *picks)])
    taps = torch.stack(taps)
    return taps.nan_to_num(-torch.inf).amax(0) if name == "max_pool" else taps.nanmean(0)


def _pytorchs_pool(name, t, **options):
    if name == "max_pool":
        return getattr(F, f"max_pool{t.ndim - 2}d")(t, **options)
    return getattr(F, f"avg_pool{t.ndim - 2}d")(t, count_include_pad=False, **options)


def _add_random_cases(seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1

    def draw(low, high, count=rank):
        return tuple(rng.integers(low, high, count, endpoint=True).tolist())

    def add(name, inputs, reference, options, **fields):
        label = f"{name}:{inputs[0].shape} {options}"
        CASES.append(given(label, inputs, reference, options=options, **fields))

    groups, ins, outs = draw(1, 3, 3)
    t, kernel = random(2, groups * ins, *draw(7, 9), seed=seed), draw(2, 4)
    geometry = {"stride": draw(1, 3), "padding": draw(0, 1, 2 * rank), "dilation": draw(1, 2)}
    weight = random(groups * outs, ins, *kernel, seed=seed) / 8
    options = {**geometry, "padding": draw(0, 4, 2 * rank), "groups": groups}
    add("conv", (t / 8, weight), functools.partial(_conv, **options), options, grads=B)

    for name in ("max_pool", "average_pool"):
        options = {"kernel_size": kernel, **geometry}
        add(name, (t,), functools.partial(_pool, name, **options), options, grads=A)
        # PyTorch has only symmetric padding, but it is the reference for rounding up.
        options = {"kernel_size": kernel, "stride": draw(2, 4), "ceil_mode": True}
        pads = draw(0, 1)
        reference = functools.partial(_pytorchs_pool, name, padding=pads, **options)
        add(name, (t,), reference, {"padding": pads * 2, **options}, grads=A)


for seed in range(9):
    _add_random_cases(seed)

# With these strides, a dilated 2 x 3 kernel over 7 x 6 lacks 1 row and 3 columns.
for pad_type, padding in {
    "valid": (0, 0, 0, 0),
    "same_upper": (0, 1, 1, 2),
    "same_lower": (1, 2, 0, 1),
}.items():
    steps = {"stride": (3, 2), "dilation": (1, 2)}
    replaced = {"padding": (5, 5, 5, 5), **steps}
    CASES.append(
        given(
            f"conv:{pad_type}",
            (IMAGES, KERNELS),
            functools.partial(_conv, padding=padding, **steps),
            options={"pad_type": pad_type, **replaced},
            grads=B,
        )
    )
    for name in ("max_pool", "average_pool"):
        reference = functools.partial(_pool, name, kernel_size=(2, 3), padding=padding, **steps)
        options = {"auto_pad": pad_type, **replaced}
        CASES.append(
            given(f"{name}:{pad_type}", (IMAGES,), reference, (2, 3), options=options, grads=A)
        )

for name in ("max_pool", "average_pool"):
    unstrided = functools.partial(_pytorchs_pool, name, kernel_size=(3, 2), stride=1)
    unfit = ((PE, X), (PE, IMAGES[0]), (PE, IMAGES[:, :, :2]), (PE, IMAGES.astype(np.int32)))
    CASES += [
        given(name, (IMAGES,), unstrided, (3, 2), grads=A, bad=unfit),
        given(f"{name}:ties", (np.ones_like(IMAGES),), unstrided, (3, 2), grads=A),
        given(
            f"{name}:halves whose sums overflow",
            (np.float16(abs(IMAGES) * 4000 + 20000),),
            lambda t, pool=unstrided: pool(t.float()).half(),
            (3, 2),
            grads=A,
        ),
    ]


def _batch_norm(t, scale, bias, mean, var, eps=1e-5):
    operands = (operand.float() for operand in (t, mean, var, scale, bias))
    return F.batch_norm(*operands, eps=eps).to(t.dtype)


STATISTICS = (*random(3, 4), abs(ROW) + 0.1)
CASES += [
    Case(
        "conv",
        (IMAGES, KERNELS),
        _conv,
        grads=B,
        bad=(
            (PE, IMAGES, HALF_KERNELS),
            (PE, IMAGES.astype(np.int32), KERNELS.astype(np.int32)),
            (PE, IMAGES[:, :3], KERNELS),
            (PE, IMAGES[..., :2], KERNELS),
            (PE, IMAGES, KERNELS[0]),
            (PE, IMAGES[..., 0], KERNELS[..., 0]),  # the default stride is for two axes
        ),
    ),
    Case("conv:halves", (HALF_IMAGES, HALF_KERNELS), _conv, grads=B),
    given(
        "conv:by position, with hints",
        (IMAGES, KERNELS[:, :2]),
        lambda t, w: _conv(t, w, (2, 1), (0, 1, 2, 3), (1, 2), 2),
        *((2, 1), (0, 1, 2, 3), (1, 2), 2, "not_set", [0.3], ["half"], [1]),
        bad=((PE, IMAGES, KERNELS), (PE, IMAGES, KERNELS[:5, :2])),
    ),
    given(
        "conv:same with a stride beyond the kernel",
        (IMAGES, KERNELS),
        lambda t, w: _conv(t, w, (4, 6)),
        options={"stride": (4, 6), "pad_type": ops.PadType.SAME_UPPER},
    ),
    given(
        "max_pool:no step starts in the padding",
        (random(1, 2, 5),),
        lambda t: F.max_pool1d(t, 2, 2, 1, ceil_mode=True),
        *((2,), (2,), (1, 1), (0,), (1,), (1,), "not_set", True, "row"),
    ),
    given(
        "batch_norm_inference",
        (IMAGES, *STATISTICS),
        functools.partial(_batch_norm, eps=0.3),
        *(0.3, 0.5),
        grads=(0, 1, 2),
        bad=(
            (PE, HALF_IMAGES, *STATISTICS),
            (PE, ROW, *STATISTICS),
            (PE, IMAGES, *STATISTICS[:3], ROW[:1]),
        ),
    ),
    Case("batch_norm_inference:rows", (X, *STATISTICS), _batch_norm, grads=(0, 1, 2)),
    Case(
        "batch_norm_inference:halves",
        (HALF_IMAGES[..., 0], *np.float16(STATISTICS)),
        _batch_norm,
        grads=(0, 1, 2),
    ),
]
