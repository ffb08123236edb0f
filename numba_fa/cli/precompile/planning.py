"""Asks the planners of real calls which kernels a workload takes, at sizes of every kind."""

from collections.abc import Iterator
from itertools import product

from ...compiler.cubins import KernelSpec
from ...engine.call import check_differentiable
from ...plan.forward import FEW_TOKENS, all_choices, plan_forward
from ...plan.operations import plan_call, plan_gradients
from ...spec.gpu import Gpu
from ...spec.launch import Launch
from .workload import CACHED_FORMS, TRAINED_FORMS, Sample, Workload

MOST_QUERIES = 2**16

# The extremes of all that a planner weighs: how full a tile is, how full the GPU, and how long a
# task. Sizes in between get a kernel of one extreme or the other.
_QUERIES = 1, FEW_TOKENS, FEW_TOKENS + 1, 4096
_KEYS = 16, 2048, 2 * MOST_QUERIES
_MOST_TOKENS = 2**24  # in a batch; with more, one launch could not append them
_BATCH_HEADS_AND_KV_HEADS = (
    *((1, group, 1) for group in (1, 4, 16, 32, 128)),
    (4096, 8, 8),
    (64, 8, 2),
)


def kernels_for(workload: Workload, gpu: Gpu) -> list[KernelSpec]:
    """Return each kernel once."""
    workloads = [workload]
    if workload.appends and workload.form in CACHED_FORMS:
        # A call that only reads a cache lists its tasks with another kernel than one that appends.
        workloads.append(workload._replace(appends=False))
    launches = (x for w in workloads for sample in _samples(w) for x in _launches(w, sample, gpu))
    return list(dict.fromkeys(KernelSpec(x.kernel, x.config, gpu.capability) for x in launches))


def _samples(workload: Workload) -> Iterator[Sample]:
    for (batch, heads, kv_heads), tokens, keys in product(
        _BATCH_HEADS_AND_KV_HEADS, workload.queries or _QUERIES, _KEYS
    ):
        sample = Sample(min(batch, _MOST_TOKENS // tokens), heads, kv_heads, tokens, keys)
        yield sample
        # Training copies too: the gradient of a sum, for one, is a broadcast array.
        yield sample._replace(top_left=True, strided=True)
        if workload.form in CACHED_FORMS:
            yield sample._replace(num_splits=2)
        if workload.form == "paged":  # the TMA loads these
            yield sample._replace(page_size=2 * MOST_QUERIES)
    if not workload.queries:  # so many make a mask's transposed summary take one more kernel
        yield Sample(1, 1, 1, MOST_QUERIES, MOST_QUERIES)


def _launches(workload: Workload, sample: Sample, gpu: Gpu) -> Iterator[Launch]:
    call = workload.call(sample)
    for choice in all_choices(call, gpu):
        yield from plan_forward(call, gpu, choice)
    if "mask" in call.spec.inputs:
        yield plan_call(workload.summary_call(sample), gpu)[-1]  # `block_summary` copies the mask
    if workload.backward and workload.form in TRAINED_FORMS:
        check_differentiable(call.spec)
        # A bias, or sinks, may be learnt or fixed.
        learnt = ([(), (name,)] if name in call.spec.inputs else [()] for name in ("bias", "sinks"))
        determinism = [True] if workload.only_deterministic else [True, False]
        for deterministic, (bias, sinks) in product(determinism, product(*learnt)):
            forward = workload.call(sample, ("q", *bias, *sinks), deterministic=deterministic)
            yield from plan_gradients(forward, gpu, is_dout_broadcast=False)
