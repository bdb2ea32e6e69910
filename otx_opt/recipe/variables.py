"""A recipe's variables, and the arithmetic in `eval(...)`. Nothing here runs the user's text."""

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from otx_opt.errors import InputError, first_line, unknown_name
from otx_opt.files import NUMBER, parse_yaml

_EVAL = re.compile(r"\s*eval\s*\((.*)\)\s*", re.DOTALL)
_LONGEST = 500
_LARGEST = 1e15
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floats, which overflow at once where integers would grow for hours
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "min": min,
    "max": max,
    "round": lambda value, digits=None: round(value if digits is None else float(value), digits),
}
RecipeArgs = Mapping[str, Any] | str


class Variables:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._definitions = definitions
        self._values: dict[str, Any] = {}
        self._open: list[str] = []

    def resolved(self, value: Any) -> Any:
        """With each `eval(...)` in it replaced by its value."""
        if isinstance(value, Mapping):
            return {key: self.resolved(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.resolved(each) for each in value]
        if not isinstance(value, str) or not (match := _EVAL.fullmatch(value)):
            return value
        if len(value) > _LONGEST:
            raise InputError(f"{value[:40]}... is longer than the limit of {_LONGEST} characters.")
        try:
            expression = ast.parse(f"({match[1]})", mode="eval").body
            return self._variable(expression.id) if isinstance(expression, ast.Name) else self._number(expression)
        except (ArithmeticError, RecursionError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"Cannot work out {value}: {first_line(error)}.") from error

    def _variable(self, name: str) -> Any:
        if name not in self._definitions:
            raise InputError(unknown_name("variable", name, self._definitions))
        if name in self._open:
            raise InputError(f"The variables depend on each other: {' -> '.join([*self._open, name])}.")
        if name not in self._values:
            self._open.append(name)
            try:
                definition = self._definitions[name]
                # A list of lists of variables could double in size with each line.
                self._values[name] = self.resolved(definition) if isinstance(definition, str) else definition
            finally:
                self._open.pop()
        return self._values[name]

    def _number(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(value):
                result = value
            case ast.Name(name):
                result = self._variable(name)
                result = float(result) if isinstance(result, str) and NUMBER.match(result) else result
            case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
                result = _OPERATORS[type(operation)](self._number(left), self._number(right))
            case ast.UnaryOp(operation, operand) if type(operation) in _OPERATORS:
                result = _OPERATORS[type(operation)](self._number(operand))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                result = _FUNCTIONS[name](*map(self._number, arguments))
            case _:
                raise ValueError(f"it may hold only numbers, variables, + - * / // % ** and {', '.join(_FUNCTIONS)}")
        if isinstance(result, bool) or not isinstance(result, int | float):
            raise ValueError(f"{ast.unparse(node)} is not a number")
        if not abs(result) <= _LARGEST:
            raise ValueError(f"{ast.unparse(node)} is past the limit of {_LARGEST:g}")
        return result


def with_args(data: Mapping[str, Any], args: RecipeArgs | None) -> dict[str, Any]:
    """A recipe's data, with these values for its variables: at the top, and in each stage that has the name."""
    values = parse_args(args)
    stages = data["stages"] if isinstance(data.get("stages"), Mapping) else {}
    declared = {name for scope in (data, *stages.values()) for name in _variables_of(scope)}
    if unknown := [name for name in values if name not in declared]:
        raise InputError("\n".join(unknown_name("recipe variable", name, declared) for name in unknown))

    def changed(scope: Any) -> Any:
        own = _variables_of(scope)
        return {**scope, "variables": {name: values.get(name, value) for name, value in own.items()}} if own else scope

    return dict(changed(data)) | ({"stages": {name: changed(each) for name, each in stages.items()}} if stages else {})


def _variables_of(scope: object) -> Mapping[str, Any]:
    variables = scope.get("variables") if isinstance(scope, Mapping) else None
    return variables if isinstance(variables, Mapping) else {}


def parse_args(text: RecipeArgs | None) -> dict[str, Any]:
    if not isinstance(text, str):
        return dict(text or {})
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The recipe's arguments are not valid JSON: {first_line(error)}.") from error
    values = {}
    # A comma inside a list is not followed by a name and its sign.
    for part in filter(str.strip, re.split(r",(?=\s*(?:[A-Za-z_]\w*\s*[=:]|$))", text)):
        if not (match := re.fullmatch(r"\s*(\w+)\s*[=:]\s*(\S.*)", part, re.DOTALL)):
            raise InputError(f"The recipe argument '{part.strip()[:80]}' is not name=value, as in a=1,b=2.")
        values[match[1]] = parse_yaml(match[2], f"The recipe argument {match[1]}")
    return values
