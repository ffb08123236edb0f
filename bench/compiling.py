"""Compiles the kernels of many calls on all cores, before the first of them runs."""

from collections.abc import Iterable
from typing import Any

import torch
from tqdm import tqdm

from numba_fa.arrays.operands import Operands
from numba_fa.compiler.cubins import KernelSpec, compile_all, is_cached
from numba_fa.engine.call import make_call
from numba_fa.plan.forward import kernels_for_more_keys, with_v_in_k
from numba_fa.plan.operations import check_call, plan_call, plan_gradients
from numba_fa.spec.call import for_training
from numba_fa.spec.gpu import Gpu
from numba_fa.spec.layout import layout_of


def find_gpu() -> tuple[str, Gpu]:
    """Return PyTorch's name for the current GPU, and its description."""
    from numba_fa.runtime.driver import describe_device

    return "cuda", describe_device(torch.cuda.current_device())


def kernels_of(
    arguments: dict[str, Any], gpu: Gpu, learnt: tuple[str, ...] = ()
) -> list[KernelSpec]:
    """Return the kernels of a call, given its keywords with q first, and of its backward pass.

    It has one if any arguments are `learnt`.
    """
    tensors = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
    options = {name: x for name, x in arguments.items() if name not in tensors}
    spec, tensors, scalars = make_call("forward", tensors, options)
    spec = for_training(spec, learnt) if learnt else spec
    operands = Operands(tensors, None)
    layouts = list(map(layout_of, operands.descriptions))
    call = check_call(with_v_in_k(spec, layouts) if operands.is_aliased else spec, scalars, layouts)
    kernels = [*(x[:2] for x in plan_call(call, gpu)), *kernels_for_more_keys(call, gpu)]
    if learnt:
        kernels += [x[:2] for x in plan_gradients(call, gpu, is_dout_broadcast=False)]
    return [KernelSpec(*x, gpu.capability) for x in kernels]


def compile_kernels(kernels: Iterable[KernelSpec]) -> None:
    if missing := [x for x in dict.fromkeys(kernels) if not is_cached(x)]:
        list(tqdm(compile_all(missing), "compiling", len(missing), unit="kernel"))
