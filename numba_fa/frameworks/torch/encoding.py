"""A call's options as an operator takes them: one JSON text, and lists of the numbers in it.

The numbers stand apart so that they can be symbolic. The text uses the public keywords, so an
exported graph does not depend on anything private. `torch.compile` traces the encoding.
"""

import json
from dataclasses import fields
from functools import lru_cache
from typing import Any

import torch

from ...arrays.versions import require_supported
from ...spec.kernel_config import KernelConfig
from ...spec.scalars import MAX_TOKENS
from ...spec.tensors import has_gradient

require_supported(torch)  # every use of PyTorch's autograd and operators imports this first

_CONFIG_FIELDS = tuple(field.name for field in fields(KernelConfig))
_INTEGERS, _REALS = (int, torch.SymInt), (float, torch.SymFloat)
_INTEGER, _REAL = "<integer>", "<real>"
_WIDEST = 2 * MAX_TOKENS  # a window's side that hides nothing, and still fits an operator
_SEED_OFFSET = 2**63  # an operator's integers have a sign

Encoded = tuple[str, list[int], list[float]]


def needing_gradients(arrays: dict[str, Any]) -> tuple[str, ...]:
    names = [name for name, x in arrays.items() if isinstance(x, torch.Tensor) and x.requires_grad]
    return tuple(names) if torch.is_grad_enabled() else ()


def has_symbols(options: dict[str, Any]) -> bool:
    """Return whether a tracer has put a symbol in the place of one of the numbers."""
    values = [*options.values()]
    values += [x for value in values if type(value) in (tuple, list) for x in value]
    return not {torch.SymInt, torch.SymFloat}.isdisjoint(map(type, values))


def fits_a_graph(operation: str, tensors: dict[str, Any], options: dict[str, Any]) -> bool:
    """Return whether an operator can take the arguments as they are.

    Functions never fit, since what they capture can change without Dynamo's guards noticing.
    """
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) or (name == "out" and operation == "forward"):
            return False
    for name in needing_gradients(tensors):
        if not has_gradient(operation, tensors, name):
            return False
    seed: Any = options.get("seed")
    if _is_integer(seed) and not 0 <= seed // 2**32 < 2**32:
        return False
    return all(
        _can_encode(x) or (name == "seed" and isinstance(x, torch.Tensor))
        for name, x in options.items()
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, _INTEGERS) and not isinstance(value, bool)


def _can_encode(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_can_encode(x) for x in value)
    if isinstance(value, str):
        return value.isidentifier()  # so it needs no escaping, and is no placeholder
    return value is None or isinstance(value, (*_INTEGERS, *_REALS, KernelConfig, torch.dtype))


def encode(names: list[str], options: dict[str, Any]) -> Encoded:
    """Encode the names of an operator's tensors, and options that fit a graph."""
    options = {"inputs": names, **options}
    if _is_integer(options.get("seed")):
        options["seed"] = options["seed"] - _SEED_OFFSET
    if isinstance(options.get("window"), (tuple, list)):
        options["window"] = [min(x, _WIDEST) if _is_integer(x) else x for x in options["window"]]
    integers: list[int] = []
    reals: list[float] = []
    return _encode(options, integers, reals), integers, reals


def _encode(value: Any, integers: list[int], reals: list[float]) -> str:
    if isinstance(value, KernelConfig):
        given = [name for name in _CONFIG_FIELDS if getattr(value, name) is not None]
        value = {name: getattr(value, name) for name in given}
    if isinstance(value, dict):
        items = [f'"{name}": {_encode(x, integers, reals)}' for name, x in value.items()]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join([_encode(x, integers, reals) for x in value]) + "]"
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, torch.dtype):
        value = str(value).removeprefix("torch.")
    if isinstance(value, str):
        return f'"{value}"'
    numbers: list[Any] = integers if _is_integer(value) else reals
    numbers.append(value)
    return f'"{_INTEGER if _is_integer(value) else _REAL}"'


def decode(text: str, integers: list[int], reals: list[float]) -> dict[str, Any]:
    """Return the options, with the tensors' names as "inputs", and any config as a dict."""
    numbers: dict[str, Any] = {_INTEGER: iter(integers), _REAL: iter(reals)}

    def fill(value: Any) -> Any:
        if type(value) is dict:
            return {name: fill(x) for name, x in value.items()}
        if type(value) is list:
            return tuple(map(fill, value))
        return next(numbers[value]) if value in numbers else value

    options = fill(_parse(text))
    if _is_integer(options.get("seed")):
        options["seed"] += _SEED_OFFSET
    return options


_parse = lru_cache(maxsize=256)(json.loads)
