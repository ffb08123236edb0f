"""Score and mask functions that Dynamo has traced, with all that they capture lifted out.

An operator takes such a function as a key, and its captures as ordinary arguments. The function is
put together again at each call, and from there on is like any other in PyTorch's operations.
"""

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ...mods.freezing import PytorchGraph

Named = dict[str, Any]

FUNCTIONS = "score_mod", "mask_mod"


class _Lifted(NamedTuple):
    graph: PytorchGraph
    place: dict[str, Any]  # the user's file and line, as a code object takes them


_lifted: list[_Lifted] = []  # by key; a compiled graph may run for as long as the process does
_keys: dict[Any, int] = {}


def _label(name: str, index: int) -> str:
    """Return the name that `_rebuild`'s function gives one of its captures."""
    return f"{name}'s captured[{index}]"


def add_function(name: str, module: Any, captured: Any, tensors: Named, options: Named) -> None:
    """Add a traced function and its captured tensors and numbers to an operator's arguments."""
    if module not in _keys:
        _keys[module] = len(_lifted)
        _lifted.append(_Lifted(PytorchGraph(module), _place_of(module)))
    tensors |= {_label(name, i): x for i, x in enumerate(captured) if torch.is_tensor(x)}
    options[name] = [_keys[module], *(None if torch.is_tensor(x) else x for x in captured)]


def rebuild_functions(tensors: Named, options: Named) -> None:
    """Undo `add_function`, and leave functions that capture the tensors."""
    for name in filter(options.get, FUNCTIONS):
        key, *numbers = options[name]
        captured = [tensors.pop(_label(name, i), x) for i, x in enumerate(numbers)]
        options[name] = _rebuild(_lifted[key], captured)


def _rebuild(lifted: _Lifted, captured: list[Any]) -> Callable[..., Any]:
    graph = lifted.graph
    function = lambda *arguments: graph(*arguments, *captured)  # noqa: E731
    code = function.__code__.replace(**lifted.place)  # so that errors point to the user's source
    return FunctionType(code, {}, closure=function.__closure__)


def _place_of(module: Any) -> dict[str, Any]:
    """Return the line of the first operation that is the user's own."""
    traces = (node.meta.get("stack_trace") or "" for node in module.graph.nodes)
    places = (re.findall(r'File "(.*)", line (\d+)', trace)[-1:] for trace in traces)
    package = __file__.rpartition("frameworks")[0]
    own = (x for place in places for x in place if not x[0].startswith(package))
    file, line = next(own, (__file__, 1))
    return {"co_filename": file, "co_firstlineno": int(line)}
