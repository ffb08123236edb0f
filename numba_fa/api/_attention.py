"""`numba_fa.attention`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from ..arrays._layout import Description
from ..arrays._library import Job
from ..arrays._operands import Operands, library_of
from ..config import KernelConfig
from ._backends import FALLBACK, choose_backend, make_job, warn_of_fallback_once
from ._request import Options, Request, check_no_overlap, check_options, check_request, check_window


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool | Literal["bottom_right", "top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    config: KernelConfig | None = None,
    backend: Literal["auto", "cuda", "simulator"] = "auto",
) -> Any:
    """softmax(scale * q k^T) v, without ever storing the scores.

    Args:
        q: (batch, seq_q, heads, head_dim), or (seq_q, head_dim) for one head. A CuPy, Numba,
            PyTorch, JAX or NumPy array, or any with DLPack or the CUDA array interface.
        k: (batch, seq_k, heads_kv, head_dim). `heads` must be a multiple of `heads_kv`.
        v: (batch, seq_k, heads_kv, head_dim_v).
        scale: Any finite number. The default is 1 / sqrt(head_dim).
        causal: With True or "bottom_right", query i sees the keys up to i + seq_k - seq_q.
            With "top_left" it sees those up to i. A query that sees none gets zeros.
        window: (left, right): a query sees only so many keys before and after its diagonal key,
            which is the last that it would see if causal. None leaves a side open.
        softcap: Replace each scaled score s by softcap * tanh(s / softcap).
        layout: "bhsd" if heads come before tokens, in the inputs and in the result.
        return_lse: Also return the log of each softmax's denominator: float32,
            (batch, heads, seq_q).
        out: An array to write the result to. It must not overlap the inputs.
        stream: The CUDA stream to run on, in place of the current stream of q's library.
        config: A choice of kernel and tile sizes. By default, the best for the problem and GPU.
        backend: "simulator" runs the kernel's source on the CPU. "auto" does so only for host
            arrays where there is no GPU.

    Returns:
        An array of q's library, dtype and device, (batch, seq_q, heads, head_dim_v);
        or that and the log-sum-exp.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched or written.
        RuntimeError: If the GPU or one of its libraries is missing.
    """
    operands = Operands((q, k, v) if out is None else (q, k, v, out), stream)
    descriptions = operands.descriptions
    where = choose_backend(backend, operands.device, stream)
    if window is not None:
        window = check_window(window)  # the cache would not look at the types inside it
    options = scale, causal, layout, return_lse, config, window, softcap
    try:
        request, spans, job = _plan(where, *options, *descriptions)
    except TypeError:  # perhaps an unhashable option, which deserves a better message
        check_options(Options(*options))
        raise
    if out is not None:
        claim_out(out, request, spans, operands)
    if where[0] == FALLBACK:
        warn_of_fallback_once()

    made = operands.run(job)
    if out is None:
        return (made[0], made[1]) if return_lse else made[0]
    return (out, made[0]) if return_lse else out


def claim_out(out: Any, request: Request, spans: Sequence[range], operands: Operands) -> None:
    """The checks of `out` that depend on more than its layout."""
    library = library_of(out, "out")
    if not library.is_writable(out):
        raise ValueError("out is read-only; pass a writable array, or None")
    check_no_overlap(request, spans, operands.addresses)
    library.note_written(out)


# Checking and planning take many times as long as a launch, and the layers of a model all ask the
# same. `typed` keeps an accepted True from answering for a refused 1.
@lru_cache(maxsize=1024, typed=True)
def _plan(
    where: tuple[str, int],
    scale: Any,
    causal: Any,
    layout: Any,
    return_lse: Any,
    config: Any,
    window: Any,
    softcap: Any,
    *descriptions: Description,
) -> tuple[Request, list[range], Job]:
    options = Options(scale, causal, layout, return_lse, config, window, softcap)
    request = check_request(descriptions, options)
    spans = [layout.span for layout in request.layouts]
    return request, spans, make_job(request, len(descriptions) == 3, *where)
