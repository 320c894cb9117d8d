# Evaluates the manifest's expressions, and binds a call by following a solved signature (compiler/binding.py).
# deg's runtime imports this, and each generated module holds a copy of it.
# There a kernel may take any name but `math` and those that start with `deg_`, so others are used only as it loads.

import math
import operator
import typing

Json = dict[str, typing.Any]
Operations = typing.Mapping[str, typing.Callable[..., typing.Any]]


def deg_repeated(values: list[int], end: int) -> int:
    """The first value from 0 up to `end` that comes again, or -1."""
    seen: dict[int, int] = {}
    for value in values:
        if 0 <= value < end and value in seen:
            return value
        seen[value] = 1
    return -1


# Integers do not wrap, so that a count too large for a device is seen to be. A host adds what needs a float library.
EXACT_OPERATIONS: Operations = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "eq")},
    **{name: getattr(operator, f"{name}_") for name in ("and", "or", "not")},
    **dict.fromkeys(["quot", "floordiv"], lambda a, b: a // b if b else 0),
    **dict.fromkeys(["rem", "mod"], lambda a, b: a % b if b else 0),
    "shl": operator.lshift,
    "shr": operator.rshift,
    "fma": lambda a, b, c: a * b + c,
    "min": lambda a, b: a if a <= b or a != a else b,
    "max": lambda a, b: a if a >= b or a != a else b,
    "select": lambda condition, a, b: a if condition else b,
    "inf": lambda: math.inf,
    "nan": lambda: math.nan,
    "at": operator.getitem,
    "in": lambda key, table: key in table,
    "len": len,
    "product": math.prod,
    "front": lambda axes, rest: axes[: len(axes) - rest],
    "list": lambda *items: list(items),
    "append": lambda axes, *items: [*axes, *items],
    "repeated": deg_repeated,
    "commas": "{:,}".format,
    "aside": lambda *notes: f" ({', '.join(filter(None, notes))})" * any(notes),
}


def deg_evaluate(expression: typing.Any, values: Json, operations: Operations) -> typing.Any:
    if type(expression) is not list:
        return values[expression] if type(expression) is str else expression
    op, *parts = expression
    if op == "has":
        return parts[0] in values
    if op == "text":
        return "".join(str(deg_evaluate(one, values, operations)) if at % 2 else one for at, one in enumerate(parts))
    if op == "let":
        values = dict(values)
        for name, value in zip(parts[:-1:2], parts[1::2], strict=True):
            values[name] = deg_evaluate(value, values, operations)
        return deg_evaluate(parts[-1], values, operations)
    return operations[op](
        *[values[one] if type(one) is str else deg_evaluate(one, values, operations) for one in parts]
    )


def deg_message(signature: Json, key: str, **facts: typing.Any) -> str:
    return deg_evaluate(signature["messages"][key], facts, {})


class Binding:
    """One call, which has taken the steps in `kinds`. A host's subclass gives the first four names."""

    operations: Operations
    error: typing.Callable[[str], Exception]
    type_name: typing.Callable[[typing.Any], str]
    tensor: typing.Callable[..., typing.Any]
    """From a parameter and its argument to a tensor, or to None if it is not one."""

    def __init__(self, signature: Json, arguments: typing.Mapping[str, typing.Any]) -> None:
        self.values: Json = {}
        self.given: Json = {}
        for parameter in signature["parameters"]:
            if (value := arguments.get(parameter["name"])) is not None:
                self._describe(parameter, parameter["name"], value)
        self.follow(signature["kinds"])
        self.wanted = {one["name"]: one for one in signature["parameters"] if one["name"] + ".new" in self.values}
        self.results = list(dict.fromkeys([*signature["results"], *self.wanted]))

    def form_of(self, parameter: Json) -> tuple[tuple[int, ...], str]:
        """The shape and type in which a tensor is stored."""
        return tuple(self.evaluate(parameter["storedShape"])), self.evaluate(parameter["storedType"])

    def on_host(self, tensor: typing.Any) -> list[int] | None:
        """A tensor's values, unless reading them would wait for a device."""
        return tensor.flatten().tolist() if tensor.is_cpu else None

    def evaluate(self, expression: typing.Any) -> typing.Any:
        return deg_evaluate(expression, self.values, self.operations)

    def follow(self, steps: list[Json]) -> None:
        values, operations = self.values, self.operations
        for step in steps:
            if step.get("name") in values or ("needs" in step and not all(map(values.__contains__, step["needs"]))):
                continue
            if "unless" in step and deg_evaluate(step["unless"], values, operations):
                continue
            if "refuse" in step:
                raise self.error(self.evaluate(step["refuse"]))
            values[step["name"]] = deg_evaluate(step["value"], values, operations)

    def _describe(self, parameter: Json, name: str, value: typing.Any) -> None:
        if "shape" in parameter and (tensor := self.tensor(parameter, value)) is not None:
            self.given[name] = tensor
            self.values |= {f"{name}.shape": list(tensor.shape), f"{name}.dtype": self.type_name(tensor.dtype)}
            if parameter.get("distinct") and (values := self.on_host(tensor)) is not None:
                self.values[f"{name}.values"] = values
            return
        if hasattr(value, "item") and not hasattr(value, "__len__") and not isinstance(value, type):  # NumPy's scalars
            value = value.item()
        kind = next((one.__name__ for one in (bool, int, float, str) if isinstance(value, one)), "other")
        if kind == "int" and value.bit_length() > 128:
            kind, shown = "other", f"a whole number of {value.bit_length()} bits"
        else:
            shown = f"of type {type(value).__name__}" if kind == "other" else f"{value!r:.40}"
        number = value if kind in ("bool", "int", "float") else math.nan
        self.values[f"{name}.value"] = self.type_name(value) if parameter["kind"] == "dtype" else number
        self.values |= {f"{name}.kind": kind, f"{name}.shown": shown}
