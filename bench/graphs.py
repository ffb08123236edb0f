"""Times calls from CUDA graphs, so that no contender's host time counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from numba_fa.engine.timing import Repeater, seconds_per_call

from .contenders import repeater

Calls = Sequence[Callable[[], Any]]

_FEWEST_CALLS = 4  # in a graph, so that the pause between two replays counts little


class Graph(NamedTuple):
    replay: Repeater
    calls: Calls  # they also keep alive the tensors that the graph reads


def seconds_per_replayed_call(contenders: Mapping[str, Calls], span: float) -> dict[str, float]:
    """Return the mean time of each contender's calls, which run in turn. Each has run before."""
    return seconds_per_captured_call({name: capture(x) for name, x in contenders.items()}, span)


def seconds_per_captured_call(graphs: Mapping[str, Graph], span: float) -> dict[str, float]:
    replays = {name: graph.replay for name, graph in graphs.items()}
    seconds = seconds_per_call(replays, torch.cuda.synchronize, span)
    return {name: seconds[name] / len(graph.calls) for name, graph in graphs.items()}


def capture(calls: Calls) -> Graph:
    graph, rounds = torch.cuda.CUDAGraph(), [*calls] * -(-_FEWEST_CALLS // len(calls))
    with torch.cuda.graph(graph):
        for call in rounds:
            call()
    return Graph(repeater(graph.replay), rounds)
