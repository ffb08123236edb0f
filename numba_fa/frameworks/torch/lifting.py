"""Gets a call's functions into a graph of `torch.compile`.

Dynamo already traces the functions of PyTorch's own FlexAttention operator, and lifts what they
capture. So a subgraph calls that operator, and then ours. When the subgraph runs, the former is
skipped, and its functions go to the latter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.decorators import DynamoConfigPatchProxy
from torch._higher_order_ops.flex_attention import flex_attention as _pytorchs
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from .lifted import FUNCTIONS, add_function
from .operators import call_operator, unpack

# Dynamo would turn a float that changes into a CPU tensor, which the function reads with `item`.
_constant_floats = DynamoConfigPatchProxy(torch._dynamo.config.patch({"specialize_float": True}))


def with_functions(
    attend: Callable[..., Any], like: torch.Tensor, score_mod: Any, mask_mod: Any
) -> Any:
    """Do what `attend(score_mod, mask_mod)` does, in a graph. Either function may be None.

    `like` has four axes. The functions are traced for scores that need a gradient if it does.
    """

    def subgraph(is_traced: bool = True) -> Any:
        if not is_traced:
            return attend(score_mod, mask_mod)
        x = like[:1, :1, :1].to(torch.promote_types(like.dtype, torch.float32))
        none = x.new_zeros((1, 1, 1), dtype=torch.int32)
        lists = none, none[None], None, None
        sees = noop_mask if mask_mod is None else mask_mod
        mask = BlockMask((1, 1), *lists, *lists, (128, 128), sees).as_tuple()
        with _constant_floats:
            _pytorchs(x, x, x, _unchanged if score_mod is None else score_mod, mask, 1.0, {})
        return attend(None, None)

    given = score_mod is not None, mask_mod is not None
    return dynamo_bypassing_wrapper(partial(_rewritten, given=given), subgraph)


def _unchanged(score: Any, *indices: Any) -> Any:
    return score


def _rewritten(subgraph: Any, given: tuple[bool, bool]) -> Callable[..., Any]:
    if torch.compiler.is_exporting():  # the graph would hold keys that only this process knows
        raise RuntimeError("an exported graph cannot hold a score_mod or a block_mask")
    if not isinstance(subgraph, torch.fx.GraphModule):  # Dynamo has broken the graph here
        return partial(subgraph, is_traced=False)
    return _Rewriter(subgraph, given).run


class _Rewriter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, subgraph: Any, given: tuple[bool, bool]) -> None:
        super().__init__(subgraph)
        self._given, self._functions = given, list[Any]()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _pytorchs:
            q, _, _, score_mod, (*_, mask_mod), _, _, *captured = args
            found = zip(FUNCTIONS, (score_mod, mask_mod), captured, strict=True)
            self._functions = [
                x for x, is_given in zip(found, self._given, strict=True) if is_given
            ]
            return q, q, q  # nothing uses them
        if target is not torch.ops.numba_fa.attention.default:
            return super().call_function(target, args, kwargs)
        tensors, options = unpack(args)
        for name, module, captured in self._functions:
            add_function(name, module, captured, tensors, options)
        return call_operator("forward", tensors, options)
