"""`numba_fa.numba_kernel`."""

from dataclasses import dataclass, field
from typing import Any, Unpack

from ..arrays.library import Job
from ..arrays.operands import Operands
from ..engine.call import make_call
from ..engine.writes import WriteChecks
from ..plan.forward import choose_config
from ..plan.operations import check_call, plan_call
from ..runtime.availability import require_gpu
from ..spec.kernel_config import KernelConfig
from ..spec.layout import HOST, layout_of
from .keywords import Keywords, add_keywords


@dataclass(frozen=True, eq=False)
class NumbaKernel:
    """A specialised kernel as a `cuda.jit` dispatcher, with all that a launch needs:

        kernel.dispatcher[kernel.blocks, kernel.threads, stream, kernel.shared_bytes](
            *kernel.arguments
        )

    Attributes:
        dispatcher: Shared by all problems that have the same specialisation.
        arguments: Opaque. They hold the addresses of the arrays, which this object keeps alive.
        config: The config in use, with every field filled in.
        out: Where a launch puts the result.
        lse: Where it puts the log-sum-exp, or None.
    """

    dispatcher: Any
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[Any, ...] = field(repr=False)
    config: KernelConfig
    out: Any = field(repr=False)
    lse: Any = field(repr=False)
    _operands: Operands = field(repr=False)


def numba_kernel(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    out: Any = None,
    config: KernelConfig | None = None,
    **features: Unpack[Keywords],
) -> NumbaKernel:
    """The kernel that `attention` would launch for these arguments. Nothing is launched.

    The arrays must be on a GPU, not JAX's, and such that the kernel can use them in place.
    `features` are the keywords of `attention` from `scale` to `precision`. No keys are split.
    """
    tensors = {"q": q, "k": k, "v": v} | ({} if out is None else {"out": out})
    options = {"return_lse": return_lse, "config": config, "num_splits": 1}
    add_keywords(tensors, options, features)
    spec, tensors, scalars = make_call("forward", tensors, options)
    operands = Operands(tensors, None)
    call = check_call(spec, scalars, list(map(layout_of, operands.descriptions)))
    call.allows_counter = False
    device = operands.device
    if device == HOST or type(operands.library).__name__ == "Jax":
        raise TypeError(f"q is a {type(q).__name__}; pass a Numba, CuPy or PyTorch array on a GPU")
    require_gpu()
    from ..runtime.dispatcher import get_dispatcher, with_addresses
    from ..runtime.driver import describe_device

    gpu = describe_device(device)
    launches = plan_call(call, gpu)
    if len(launches) != 1 or len(call.layouts) > len(spec.numbers):
        raise ValueError(
            f"q is {call.layout('q').shape} and v is {call.layout('v').shape}, which is not one "
            "launch; pass non-empty arrays that the kernel can use in place, or use "
            'KernelConfig("simple"). '
            'A mask must come as a block_summary, and both that and key_range need "mma".'
        )
    WriteChecks(call)(tensors, operands.addresses)
    kernel, chosen, params, blocks, _ = launches[0]
    dispatcher = get_dispatcher(kernel, chosen, device)

    def launch_nothing(addresses: list[int], stream: int) -> None:
        """Running the job only allocates the results."""

    results = [] if out is None else [out]
    results += operands.run(Job(tuple(call.layouts[len(tensors) :]), launch_nothing))
    params = with_addresses(params, operands.addresses, device)
    return NumbaKernel(
        dispatcher,
        blocks,
        chosen.threads,
        chosen.shared_bytes,
        (chosen, params),
        choose_config(call, gpu)[0].as_kernel_config(),
        results[0],
        results[1] if return_lse else None,
        operands,
    )
