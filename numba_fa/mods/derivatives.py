"""Differentiates a `score_mod` in reverse mode, by its score and by the arrays that it reads."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from .diagonals import is_constant_on_diagonals
from .functions import UserFunction, explain_failure, quote_line
from .graph import Branch, Graph, Node, Return, Tree, ancestors, branch
from .intrinsics import add_at, select
from .tracing import trace

_KINDS = float, int, int, int, int
_LN_2 = math.log(2)


class _Term:
    """A node with operators, in which the rules are written. NumPy's division never raises."""

    def __init__(self, apply: Callable[..., Any], node: Any) -> None:
        self._apply, self.node = apply, node

    def of(self, operation: Any, *others: Any) -> "_Term":
        operands = (x.node if isinstance(x, _Term) else x for x in others)
        return _Term(self._apply, self._apply(operation, self.node, *operands))

    def __add__(self, other: Any) -> "_Term":
        return self.of(operator.add, other)

    def __mul__(self, other: Any) -> "_Term":
        return self.of(operator.mul, other)

    def __truediv__(self, other: Any) -> "_Term":
        return self.of(np.divide, other)

    def __neg__(self) -> "_Term":
        return self.of(operator.neg)

    def only_if(self, condition: "_Term", is_true: bool = True) -> "_Term":
        return condition.of(select, *((self, 0.0) if is_true else (0.0, self)))


def _by_base(g: _Term, y: _Term, x: _Term, n: _Term) -> _Term:
    return (g * n * x.of(np.power, n + -1)).only_if(n.of(operator.ne, 0))


def _gaussian(x: _Term) -> _Term:
    return (-x * x).of(np.exp) * (2 / math.sqrt(math.pi))


# For each operand, its gradient from the result's gradient g, the result y and the operands.
_BY_NAMES: dict[str, tuple[Callable[..., _Term] | None, ...]] = {
    "float float32 float64 pos positive": (lambda g, *_: g,),
    "neg negative": (lambda g, *_: -g,),
    "add": (lambda g, *_: g, lambda g, *_: g),
    "sub subtract": (lambda g, *_: g, lambda g, *_: -g),
    "mul multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "truediv divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "mod remainder": (lambda g, *_: g, lambda g, y, a, b: -g * (a / b).of(np.floor)),
    "fmod": (lambda g, *_: g, lambda g, y, a, b: -g * (a / b).of(np.trunc)),
    "pow power": (_by_base, lambda g, y, x, n: (g * y * x.of(np.log)).only_if(y.of(bool))),
    "square": (lambda g, y, x: g * x * 2.0,),
    "sqrt": (lambda g, y, x: g * 0.5 / y,),
    "cbrt": (lambda g, y, x: g / (y * y * 3.0),),
    "hypot": (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * _LN_2,),
    "expm1": (lambda g, y, x: g * x.of(np.exp),),
    "log": (
        lambda g, y, x, base=None: g / x if base is None else g / (x * base.of(np.log)),
        lambda g, y, x, base: -g * y / (base * base.of(np.log)),
    ),
    "log2": (lambda g, y, x: g / (x * _LN_2),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "log1p": (lambda g, y, x: g / (x + 1.0),),
    "sin": (lambda g, y, x: g * x.of(np.cos),),
    "cos": (lambda g, y, x: -g * x.of(np.sin),),
    "tan": (lambda g, y, x: g * (y * y + 1.0),),
    "asin arcsin": (lambda g, y, x: g / (-x * x + 1.0).of(np.sqrt),),
    "acos arccos": (lambda g, y, x: -g / (-x * x + 1.0).of(np.sqrt),),
    "atan arctan": (lambda g, y, x: g / (x * x + 1.0),),
    "atan2 arctan2": (
        lambda g, y, a, b: g * b / (a * a + b * b),
        lambda g, y, a, b: -g * a / (a * a + b * b),
    ),
    "sinh": (lambda g, y, x: g * x.of(np.cosh),),
    "cosh": (lambda g, y, x: g * x.of(np.sinh),),
    "tanh": (lambda g, y, x: g * (-y * y + 1.0),),
    "asinh arcsinh": (lambda g, y, x: g / (x * x + 1.0).of(np.sqrt),),
    "acosh arccosh": (lambda g, y, x: g / (x * x + -1.0).of(np.sqrt),),
    "atanh arctanh": (lambda g, y, x: g / (-x * x + 1.0),),
    "erf": (lambda g, y, x: g * _gaussian(x),),
    "erfc": (lambda g, y, x: -g * _gaussian(x),),
    "radians": (lambda g, *_: g * (math.pi / 180),),
    "degrees": (lambda g, *_: g * (180 / math.pi),),
    "abs absolute fabs": (lambda g, y, x: g * x.of(np.sign),),
    "copysign": (lambda g, y, x, sign: g * x.of(np.sign) * y.of(np.sign), None),
    "min max minimum maximum fmin fmax": (
        lambda g, y, a, b: g.only_if(y.of(operator.eq, a)),
        lambda g, y, a, b: g.only_if(y.of(operator.eq, a), False),
    ),
    "select": (None, lambda g, y, c, *_: g.only_if(c), lambda g, y, c, *_: g.only_if(c, False)),
    "with_slope": (lambda g, *_: g, lambda g, y, value, x, slope: g * slope, None),
    "lt le gt ge eq ne less less_equal greater greater_equal equal not_equal bool truth not_ "
    "logical_and logical_or logical_xor logical_not isnan isinf isfinite int int32 int64 round "
    "rint floor ceil trunc sign floordiv floor_divide detached": (None, None),
}
_RULES = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}


@lru_cache(maxsize=256)
def derivative_of(function: UserFunction) -> UserFunction:
    """Return the derivative by the score. It has the function's own arguments and captures."""
    graph, tree = _trace(function, "pass score_mod_derivative")
    score = graph.apply("argument", 0)

    def slope(path: Return) -> Return:
        return Return(_gradients(graph, path.value, lambda x: x is score).get(score, 0.0))

    return function.replaced(graph.function(len(_KINDS), _map_paths(slope, tree)))


@lru_cache(maxsize=256)
def gradients_of(
    function: UserFunction, wanted: tuple[int, ...], total: str
) -> tuple[UserFunction, bool]:
    """Return a function that adds one score's terms to the gradients of the `wanted` arrays.

    It takes the gradient of `function`'s result after the usual arguments. Its captures end with an
    array of sums for each gradient, of the dtype `total`. Also return whether one call can stand
    for all the scores of a diagonal, if it is given the sum of their gradients.
    """
    graph, tree = _trace(function, "detach the arrays that it reads")
    first, outer = function.array_count, graph.apply("argument", len(_KINDS))
    sums = {graph.apply("array", x): graph.apply("array", first + i) for i, x in enumerate(wanted)}

    def is_read(node: Node) -> bool:
        return node.operation is operator.getitem and node.operands[0] in sums

    def additions(path: Return) -> Return:
        effects = []
        for read, slope in _gradients(graph, path.value, is_read).items():
            (array, index), term = read.operands, graph.apply(operator.mul, outer, slope)
            effects.append(graph.apply(add_at, sums[array], index, term, line=read.line))
        return Return(0.0, tuple(effects))

    tree = _map_paths(additions, tree)
    frozen = graph.function(len(_KINDS) + 1, tree)
    unchecked = tuple(first + i for i, x in enumerate(wanted) if x in function.unchecked)
    more = tuple((total, function.arrays[i][1]) for i in wanted)
    return function.replaced(frozen, more, unchecked), is_constant_on_diagonals(tree)


def _trace(function: UserFunction, advice: str) -> tuple[Graph, Tree]:
    graph, tree, error, _ = trace(function.frozen, function.arrays, function.float_count, _KINDS)
    if error:
        reason = explain_failure(error, function.code, advice)
        raise TypeError(f"{function.name} cannot be differentiated: {reason}")
    return graph, tree


def _map_paths(change: Callable[[Return], Return], tree: Tree) -> Tree:
    if isinstance(tree, Branch):
        return branch(
            tree.condition, _map_paths(change, tree.taken), _map_paths(change, tree.other)
        )
    return tree and change(tree)


def _gradients(graph: Graph, result: Any, is_leaf: Callable[[Node], bool]) -> dict[Node, Any]:
    """Return the derivative of `result` by each leaf on which it depends."""
    nodes, active = ancestors([result], set()), set[Node]()
    for node in nodes:
        if is_leaf(node) or any(_varying_operands(node, active)):
            active.add(node)
    sums: dict[Node, Any] = {result: 1.0} if result in active else {}
    for node in reversed(nodes):
        if node not in sums or is_leaf(node):
            continue
        term, name = partial(_Term, partial(graph.apply, line=node.line)), _name(node)
        terms = [term(x) for x in (sums.pop(node), node, *node.operands)]
        for x, rule in _varying_operands(node, active):
            if rule is ... or (
                name == "with_slope" and x is node.operands[1] and node.operands[2] is None
            ):
                what = "one of its operations" if name == "with_slope" else name
                raise TypeError(
                    f"score_mod cannot be differentiated: {what} has no derivative here; for the "
                    f"score's, pass score_mod_derivative\n"
                    + quote_line(graph.source.co_filename, node.line)
                )
            gradient = rule(*terms)
            sums[x] = (gradient + sums[x] if x in sums else gradient).node
    return sums


def _name(node: Node) -> str:
    return getattr(node.operation, "__name__", node.operation)


def _varying_operands(node: Node, active: set[Node]) -> list[tuple[Node, Any]]:
    """Return the operands through which a gradient passes, each with its rule or an ellipsis."""
    rules: Any = _RULES.get(_name(node), [...] * len(node.operands))
    return [
        (x, rule) for x, rule in zip(node.operands, rules, strict=False) if rule and x in active
    ]
