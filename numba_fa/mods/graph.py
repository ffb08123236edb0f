"""A traced function as a graph of operations on numbers, and the way back to a plain function.

That function reaches the kernels as a user's own does. Its lines are those of the user's source, so
errors still point there.
"""

import ast
import operator
import sys
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from .bytecode import Code
from .freezing import LIBRARY_NAMES, Frozen
from .intrinsics import select


class Node:
    """An operation is a function that kernels can call, or one of the names in `_Writer._compute`.

    Its operands are nodes and Python's numbers.
    """

    def __init__(self, operation: Any, operands: tuple[Any, ...], line: int, number: int) -> None:
        self.operation, self.operands, self.line, self.number = operation, operands, line, number


class Branch(NamedTuple):
    condition: Node
    taken: "Tree"
    other: "Tree"


class Return(NamedTuple):
    value: Any
    effects: tuple[Node, ...] = ()


Tree = Branch | Return | None
"""This holds each path through a function. None stands for a path on which the function fails."""


def branch(condition: Node, taken: Tree, other: Tree) -> Tree:
    if taken is None or other is None or taken == other:
        return taken or other
    return Branch(condition, taken, other)


class Graph:
    """Makes the nodes for the function whose code is `source`. Equal nodes are one object."""

    def __init__(self, source: CodeType) -> None:
        self.source = source
        self._nodes: dict[Any, Node] = {}

    def apply(self, operation: Any, *operands: Any, line: int | None = None) -> Any:
        if operation is select and type(operands[0]) is not Node:
            return operands[1 if operands[0] else 2]
        if callable(operation) and Node not in map(type, operands):
            with np.errstate(all="ignore"):
                result = operation(*operands)
            return result.item() if isinstance(result, np.generic | np.ndarray) else result
        if operation in (operator.lt, operator.le) and _is_distance_and_limit(*operands):
            # The compiler makes one unsigned comparison of these two, with no absolute value.
            (x,), limit = operands[0].operands, operands[1]
            ends = (self.apply(operation, *pair, line=line) for pair in ((-limit, x), (x, limit)))
            return self.apply(operator.and_, *ends, line=line)
        key = operation, *(x if type(x) is Node else repr(x) for x in operands)
        if key not in self._nodes:
            self._nodes[key] = Node(operation, operands, line or self.line(), len(self._nodes))
        return self._nodes[key]

    def nodes(self) -> list[Node]:
        """Return the nodes so far, each after its operands."""
        return [*self._nodes.values()]

    def line(self) -> int:
        """Return the line that is running in the function's file."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename != self.source.co_filename:
            frame = frame.f_back
        return frame.f_lineno if frame else self.source.co_firstlineno

    def function(self, parameter_count: int, tree: Tree) -> Frozen:
        """Return the function that computes `tree`, with no operation that it does not need."""
        writer, line = _Writer(), self.source.co_firstlineno
        parameters = [ast.arg(f"argument_{i}") for i in range(parameter_count)]
        signature = ast.arguments([], parameters, None, [], [], None, [])
        body: Any = writer.statements(tree or Return(0.0), set())
        fields: dict[str, Any] = {"args": signature, "body": body, "decorator_list": []}
        definition = _at(line, ast.FunctionDef(name=self.source.co_name, **fields))
        module = ast.fix_missing_locations(ast.Module([definition], []))
        code = compile(module, self.source.co_filename, "exec").co_consts[0]
        return "function", Code(code), tuple(writer.scope.items()), (), (), ()


def _is_distance_and_limit(x: Any, limit: Any) -> bool:
    """Return whether `x` is an absolute value, and `limit` an int64 constant of 0 or more."""
    return type(limit) is int and 0 <= limit < 2**63 and x.operation in (abs, operator.abs)


def ancestors(roots: Any, known: set[Node]) -> list[Node]:
    """Return the nodes that `roots` need and that are not `known`, each after its operands."""
    found, pending = set[Node](), list(roots)
    while pending:
        if type(node := pending.pop()) is Node and node not in found and node not in known:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.number)


def _at(line: int, statement: Any) -> Any:
    statement.lineno = statement.end_lineno = line
    return statement


class _Writer:
    def __init__(self) -> None:
        self.scope: dict[str, Frozen] = {}
        self._names: dict[Node, str] = {}
        self._numbers = count()  # Numba is slow over a name that several branches assign to
        self._shared: dict[int, set[Node]] = {}

    def statements(self, tree: Any, known: set[Node]) -> list[ast.stmt]:
        """Compute what both arms of a branch need before it, so that the code stays short."""
        needed, body = ancestors(self._on_every_path(tree), known), []
        for node in needed:
            name = self._names[node] = f"value_{next(self._numbers)}"
            assignment = ast.Assign([ast.Name(name, ast.Store())], self._compute(node))
            body.append(_at(node.line, assignment))
        if type(tree) is Return:
            return [*body, ast.Return(self._read(tree.value))]
        arms = (self.statements(arm, known | {*needed}) for arm in (tree.taken, tree.other))
        return [*body, _at(tree.condition.line, ast.If(self._read(tree.condition), *arms))]

    def _on_every_path(self, tree: Any) -> set[Node]:
        if id(tree) not in self._shared:
            if type(tree) is Return:
                roots = [tree.value, *tree.effects]
            else:
                taken, other = map(self._on_every_path, (tree.taken, tree.other))
                roots = [tree.condition, *(taken & other)]
            self._shared[id(tree)] = {*ancestors(roots, set())}
        return self._shared[id(tree)]

    def _read(self, x: Any) -> ast.expr:
        return ast.Name(self._names[x], ast.Load()) if type(x) is Node else ast.Constant(x)

    def _global(self, *frozen: Any) -> ast.expr:
        name = "_".join(map(str, frozen)).replace(".", "_")
        self.scope[name] = frozen
        return ast.Name(name, ast.Load())

    def _compute(self, node: Node) -> ast.expr:
        operands = [self._read(x) for x in node.operands]
        match node.operation:
            case "argument":
                return ast.Name(f"argument_{node.operands[0]}", ast.Load())
            case "array" | "float":
                return self._global(node.operation, node.operands[0])
            case "tuple":
                return ast.Tuple(operands, ast.Load())
            case "size":
                shape = ast.Attribute(operands[0], "shape", ast.Load())
                return ast.Subscript(shape, operands[1], ast.Load())
        return ast.Call(self._global("library", LIBRARY_NAMES[id(node.operation)]), operands, [])
