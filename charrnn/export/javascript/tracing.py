"""Generates JavaScript functions by calling their Python definitions on traced values."""

import inspect
from collections.abc import Callable
from typing import Any, Self

from charrnn.cells import Cell


class _Value:
    """A JavaScript expression. Each operation appends a declaration to the shared `statements`."""

    def __init__(self, statements: list[str], expression: str) -> None:
        self.statements = statements
        self.name = f"v{len(statements)}"
        statements.append(f"const {self.name} = {expression};")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known at trace time")

    def format_operand(self, value: Any) -> str:
        """Return the name of a traced `value`, or the literal of a Python number."""
        return value.name if isinstance(value, _Value) else self.format_literal(value)

    def format_literal(self, number: Any) -> str:
        return repr(float(number))

    def compute(self, template: str, *operands: Any) -> Self:
        """Declare and return the value of the format string `template`, filled with `operands`."""
        return type(self)(self.statements, template.format(*map(self.format_operand, operands)))


def _make_operators(template: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the method for the binary operator `template`, and its reflected method."""
    return (lambda a, b: a.compute(template, a, b)), (lambda b, a: b.compute(template, a, b))


class _Float(_Value):
    """A number, with the operations that a cell may use."""

    __add__, __radd__ = _make_operators("{} + {}")
    __sub__, __rsub__ = _make_operators("{} - {}")
    __mul__, __rmul__ = _make_operators("{} * {}")
    __truediv__, __rtruediv__ = _make_operators("{} / {}")
    __pow__ = _make_operators("{} ** {}")[0]

    def __neg__(self) -> Self:
        return self.compute("-{}", self)

    def tanh(self) -> Self:
        return self.compute("1 - 2 / (Math.exp(2 * {}) + 1)", self)  # faster than Math.tanh

    def exp(self) -> Self:
        return self.compute("Math.exp({})", self)

    def sqrt(self) -> Self:
        return self.compute("Math.sqrt({})", self)


class _Uint64(_Value):
    """A BigInt that wraps around at 2**64."""

    __add__, __radd__ = _make_operators("BigInt.asUintN(64, {} + {})")
    __mul__, __rmul__ = _make_operators("BigInt.asUintN(64, {} * {})")
    __and__, __xor__, __rshift__ = (
        _make_operators(f"{{}} {symbol} {{}}")[0] for symbol in ("&", "^", ">>")
    )

    def format_literal(self, number: Any) -> str:
        return f"{int(number)}n"


def trace_cell(cell: Cell) -> str:
    """Return the source of `updateState`, which applies `cell.forward` to each of `size` units."""
    statements: list[str] = []

    def load_slots(array_name: str, slot_count: int) -> tuple[_Float, ...]:
        return tuple(
            _Float(statements, f"{array_name}[{slot} * size + unit]") for slot in range(slot_count)
        )

    state = load_slots("state", cell.state_count)
    new_state, _ = cell.forward(
        load_slots("fromInput", cell.gate_count), load_slots("fromState", cell.gate_count), state
    )
    statements += [
        f"state[{slot} * size + unit] = {state[slot].format_operand(value)};"
        for slot, value in enumerate(new_state)
    ]
    loop = ["for (let unit = 0; unit < size; unit++) {", *(f"  {line}" for line in statements), "}"]
    return _format_function("updateState", ["fromInput", "fromState", "state", "size"], loop)


def trace_integer_function(name: str, function: Callable[..., Any]) -> str:
    """Return the source of `name`, which computes `function` from BigInts in uint64 arithmetic."""
    statements: list[str] = []
    parameters = list(inspect.signature(function).parameters)
    result = function(*(_Uint64(statements, parameter) for parameter in parameters))
    return _format_function(name, parameters, [*statements, f"return {result.name};"])


def _format_function(name: str, parameters: list[str], statements: list[str]) -> str:
    body = "".join(f"  {statement}\n" for statement in statements)
    return f"function {name}({', '.join(parameters)}) {{\n{body}}}\n"
