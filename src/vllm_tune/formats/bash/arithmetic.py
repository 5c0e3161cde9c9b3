"""`$((...))`, where every number in it is known."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Python and bash agree on numbers from 0 up to here, and round or wrap the others differently.
WORD_BITS = 63


def calculate(source: str) -> int | None:
    if not re.fullmatch(r"[\d\s()*/%<>=!+-]{1,200}", source):
        return None
    try:
        return _value(ast.parse(" ".join(source.split()), mode="eval").body)
    except (SyntaxError, ArithmeticError, KeyError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            first, second = _value(left), _value(right)
            grows_fast = isinstance(operation, ast.Pow | ast.LShift) and second > WORD_BITS
            if not grows_fast:
                result = int(OPERATORS[type(operation)](first, second))
                if 0 <= result < 1 << WORD_BITS:
                    return result
    raise ArithmeticError
