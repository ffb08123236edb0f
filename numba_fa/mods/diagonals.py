"""Finds out whether a function depends on a score's position only through q_index - k_index."""

import operator
from typing import Any

from .graph import Branch, Node, Tree, ancestors

_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
_SCORE, _INDICES = 0, (3, 4)  # these are places among the arguments


def is_constant_on_diagonals(tree: Tree) -> bool:
    """Return whether a traced `score_mod` does the same for all the scores of a diagonal.

    Each node gets its *step*: what it gains when both indices grow by 1, or None if that varies.
    """
    roots, steps = _roots(tree), dict[Node, int | None]()
    for node in ancestors(roots, set()):
        steps[node] = _step(node, [steps[x] if type(x) is Node else 0 for x in node.operands])
    return all(steps[x] == 0 for x in roots if type(x) is Node)


def _roots(tree: Tree) -> list[Any]:
    if isinstance(tree, Branch):
        return [tree.condition, *_roots(tree.taken), *_roots(tree.other)]
    return [tree.value, *tree.effects] if tree else []


def _step(node: Node, steps: list[Any]) -> int | None:
    operation, operands = node.operation, node.operands
    if operation == "argument":
        return None if operands[0] == _SCORE else int(operands[0] in _INDICES)
    if None in steps:
        return None
    if operation in (operator.add, operator.sub, operator.neg):
        return int(operation(*steps))
    if operation in _COMPARISONS and steps[0] == steps[1]:
        return 0
    return None if any(steps) else 0
