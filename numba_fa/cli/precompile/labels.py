"""Describes a kernel in one line of a listing."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from ...compiler.cubins import KernelSpec
from ...spec.element import Element

# The rest of the line implies these settings.
_IMPLIED = ("kernel", "warps", "optimized_softmax", "adds_chunks", "eager_load_blocks")


def label(spec: KernelSpec) -> str:
    """Return a line such as "sm_90  forward_wgmma.attention_forward  bfloat16 causal ..."."""
    module = spec.kernel.__module__.rpartition(".")[2]
    architecture = "sm_{}{}".format(*spec.capability)
    return f"{architecture}  {module}.{spec.kernel.__name__}  {' '.join(_settings(spec.config))}"


def _settings(config: Any) -> Iterator[str]:
    for field in fields(config):
        name, value = field.name, getattr(config, field.name)
        if value is False or value == field.default or name in _IMPLIED:
            continue
        if name == "dtype":
            yield value
        elif value is True:
            yield name
        elif isinstance(value, Element):
            yield f"{name}={value.dtype}"
        else:
            yield f"{name}={getattr(value, '__name__', value)}"
