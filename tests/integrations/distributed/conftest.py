"""Local processes on gloo, which the tests share. Each group is the last ranks of the world."""

import datetime
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from numba_fa import KernelConfig

torch = pytest.importorskip("torch")

WORLD, _groups = 8, {}
SMALLEST = {
    "simple": KernelConfig("simple", block_q=16, block_k=8, warps=1),
    "mma": KernelConfig("mma", block_q=16, block_k=16, warps=1),
}


def _on_small_tiles(function, *arrays, **options):
    """The simulator is far quicker on these."""
    config = SMALLEST["simple" if arrays[0].dtype == torch.float64 else "mma"]
    return function(*arrays, **options, config=None if arrays[0].is_cuda else config)


def _join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    blocks = importlib.import_module("numba_fa.integrations.distributed.blocks")
    for name in "attention", "attention_varlen", "attention_backward":
        setattr(blocks, name, partial(_on_small_tiles, getattr(blocks, name)))
    timeout = datetime.timedelta(seconds=300)
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    for size in 1, 2, 3, 4, 8:
        _groups[size] = distributed.new_group(range(WORLD - size, WORLD), timeout)


def _call(function, size, arguments):
    torch.manual_seed(0)
    return function(_groups[size], *arguments)


@pytest.fixture(scope="package")
def on_ranks():
    """A function that runs `function(group, *arguments)` on each rank of a group of some size."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "numba_fa.integrations.distributed", __name__])
    with ExitStack() as stack:
        store = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        ranks = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(WORLD)]
        for joined in [x.submit(_join, store, rank) for rank, x in enumerate(ranks)]:
            joined.result()

        def run(size, function, *arguments):
            calls = [x.submit(_call, function, size, arguments) for x in ranks[-size:]]
            for error in [call.exception() for call in calls]:
                if error:
                    raise error
            return calls[0].result()

        yield run
