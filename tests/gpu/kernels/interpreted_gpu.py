"""What Triton's interpreter and PyTorch's CPU build lack, to run a GPU's backend.

Our kernels run as they are. PyTorch's three CUDA ops get stand-ins, so for those the tests show
only that we call them as their documentation says.
"""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


@contextmanager
def interpreting(patch):
    _compute_with_bfloat16(patch)
    _save_time(patch)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    library.impl("addmm.dtype_out", _add_product, "CPU")
    with np.errstate(over="ignore"):  # A GPU's `exp` overflows to infinity in silence.
        yield


def _compute_with_bfloat16(patch):
    """The interpreter holds it as uint16. It would multiply those, and round towards zero."""
    builder = interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        bits = handle.data.astype(np.uint32) << 16
        return interpreter.TensorHandle(bits.view(np.float32), tl.float32)

    def cast_to_nearest(self, handle, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(handle), to)
        bits = torch.tensor(handle.data).bfloat16().view(torch.int16).numpy()
        return interpreter.TensorHandle(bits.view(np.uint16), tl.bfloat16)

    patch.setattr(builder, "cast_impl", cast_to_nearest)
    patch.setattr(
        builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    )


def _save_time(patch):
    """Each call from a kernel would patch Triton's language again, which takes most of the time."""
    call, called = interpreter.InterpretedFunction.__call__, set()

    def directly(self, *arguments, **options):
        if self in called:
            return self.rewrite()(*arguments, **options)
        called.add(self)
        return call(self, *arguments, **options)

    patch.setattr(interpreter.InterpretedFunction, "__call__", directly)
    builder = (
        interpreter.interpreter_builder
    )  # Only debugging looks at the overflows that it finds.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def _add_product(total, a, b, out_dtype, *, beta=1, alpha=1, out):
    assert (total.dtype, a.dtype) == (out_dtype, b.dtype)
    return out.copy_(total + a.float() @ b.float())


def _flash(q, k, v, starts, longest, is_causal, options):
    """Return the (heads, queries, keys) scores, and a key and a value for each query head."""
    for t in (q, k, v):
        assert t.dtype in (torch.float16, torch.bfloat16) and t.stride(-1) == 1
        assert t.data_ptr() % 16 == 0 and not any(n % 8 for n in (*t.stride()[:-1], t.shape[-1]))
    assert starts.dtype is torch.int32 and starts[-1] == len(q) and longest == starts.diff().max()
    places = torch.arange(len(q))
    sequences, behind = torch.bucketize(places, starts, right=True), places[:, None] - places
    seen = sequences[:, None] == sequences
    left, right = options["window_size_left"], 0 if is_causal else options["window_size_right"]
    seen &= ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))
    k, v = (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhf,khf->hqk", q.float(), k) * options["scale"]
    return scores.masked_fill(~seen, -torch.inf), k, v


def _flash_forward(q, k, v, starts, _, longest, __, rate, is_causal, debug, **options):
    scores, _, values = _flash(q, k, v, starts, longest, is_causal, options)
    out = torch.einsum("hqk,khf->qhf", scores.softmax(2), values).to(q.dtype).contiguous()
    return out, scores.logsumexp(2), *(torch.empty(0) for _ in range(3))


def _flash_backward(
    grad, q, k, v, out, log_sums, starts, _, longest, __, rate, is_causal, *rest, **options
):
    """From the saved output and log-sum-exps, as flash attention does it."""
    scores, keys, values = _flash(q, k, v, starts, longest, is_causal, options)
    weights, grad = (scores - log_sums[..., None]).exp(), grad.float()
    of_weights = torch.einsum("qhf,khf->hqk", grad, values)
    of_scores = weights * (of_weights - (grad * out).sum(2).T[..., None]) * options["scale"]
    of_k, of_v = (
        torch.einsum("hqk,qhf->khf", *pair).unflatten(1, (k.shape[1], -1)).sum(2)
        for pair in ((of_scores, q.float()), (weights, grad))
    )
    of_q = torch.einsum("hqk,khf->qhf", of_scores, keys)
    return tuple(t.to(q.dtype).contiguous() for t in (of_q, of_k, of_v))
