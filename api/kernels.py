"""Kernels as Python functions, and the libraries that hold them."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from os import PathLike
from pathlib import Path
from typing import Any

from deg.compiler.binding import annotation
from deg.compiler.errors import ArgumentError
from deg.compiler.formats.format import Format
from deg.compiler.front.parser import library_formats, load_all
from deg.compiler.front.source import suggest
from deg.compiler.front.spec import Parameter, Spec
from deg.runtime.binding import by_name
from deg.runtime.device import Array, Device
from deg.runtime.dispatch import Dispatcher
from deg.runtime.jobs import DECLINED
from deg.runtime.packed import Packed, pack
from deg.runtime.plane_copy import pack_on_device


class Kernel:
    """A spec's kernel, called like a function. It compiles each variant when a call first needs it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.__name__ = self.__qualname__ = spec.name
        self.__signature__ = _signature(spec)
        self.__doc__ = "\n\n".join(filter(None, [f"{spec.name}{self.__signature__}", spec.doc, _returns(spec)]))
        self.dispatcher = Dispatcher(spec)
        self.fingerprint = self.dispatcher.fingerprint

    def __call__(self, /, *args: Any, backend: str | Device | None = None, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_compiling():
            from deg.integrations.pytorch import traced_call

            return traced_call(self.fingerprint, args, kwargs, backend.name if isinstance(backend, Device) else backend)
        # A shortcut declines any call that autograd should see.
        if (result := self.dispatcher.shortcuts.call(args, kwargs, backend)) is not DECLINED:
            return result
        if torch is not None and torch.is_grad_enabled():
            for value in (*args, *kwargs.values()):
                if getattr(value, "requires_grad", False):
                    return self._call_under_autograd(args, kwargs, backend)
        return self.dispatcher.call_the_general_way(args, kwargs, backend)

    def _call_under_autograd(self, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str | Device | None) -> Any:
        from deg.integrations.pytorch import without_backward

        arguments = by_name(self.spec, args, kwargs)
        return without_backward(self.spec, arguments, lambda: self.dispatcher.call(args, kwargs, backend))

    def with_backward(
        self, backward: Callable[..., Any] | None = None, *, like: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """This kernel as a function that torch can differentiate. The kernel itself does not change.

        `like` is the same maths in torch, and is run again on the saved arguments. Or `backward` takes the gradient of
        each result and then the call's arguments, and returns a dict of their gradients by name.
        """
        from deg.integrations.gradients import Trainable

        return Trainable(self, backward, like)

    def __deepcopy__(self, _: Any) -> "Kernel":
        """Like a function, it is its own copy. A model that holds one can then be copied."""
        return self

    def __repr__(self) -> str:
        return f"<deg kernel {self.spec.name}>"


class Library:
    """The kernels and formats of some spec files, as attributes. Iterating gives the kernels' names."""

    def __init__(self, specs: Mapping[str, Spec | Format]) -> None:
        vars(self).update({name: Kernel(one) if isinstance(one, Spec) else one for name, one in specs.items()})

    def __getattr__(self, name: str) -> Kernel:
        mend = suggest(name, vars(self), f"The kernels are {', '.join(self)}.")
        raise AttributeError(f"there is no kernel `{name}`. {mend}")

    def __getitem__(self, name: str) -> Kernel:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, one in vars(self).items() if isinstance(one, Kernel))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<deg.Library of {', '.join(self)}>"


def load(path: str | PathLike[str], *more: str | PathLike[str]) -> Library:
    """The kernels in a `.deg` file, or in all those of a folder. It reads the files anew each time."""
    for one in (path, *more):
        if not isinstance(one, str | PathLike):
            raise ArgumentError(
                f"`load` takes the path of a spec file or a folder, but was given a {type(one).__name__}"
            )
    return Library(load_all(map(Path, (path, *more))))


@functools.cache
def library() -> Library:
    """`deg.ops`."""
    return load(str(resources.files("deg.specs")))


def packed(data: Any, format: str | Format) -> Packed:
    """A tensor from rows of blocks: uint8 `[..., bytes a row]`, of any kind of array. It has a copy, where `data` lies.

    `format` is the name of one of the library's, or a format from `deg.load`.
    """
    if not isinstance(format, Format):
        known = library_formats()
        if not isinstance(format, str) or format.lower() not in known:
            mend = suggest(str(format), known, f"The library has {', '.join(known)}; load your own with `deg.load`.")
            raise ArgumentError(f"{format!r:.60} is not a format. {mend}")
        format = known[format.lower()]
    return pack_on_device(data, format) if isinstance(data, Array) else pack(data, format)


class _Text(str):
    """A piece of a spec, which a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _signature(spec: Spec) -> inspect.Signature:
    backend = inspect.Parameter("backend", inspect.Parameter.KEYWORD_ONLY, default=None)
    return inspect.Signature([*map(_parameter, spec.parameters.values()), backend])


def _parameter(parameter: Parameter) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if parameter.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    text = annotation(parameter)
    if parameter.is_written:
        text = f"{parameter.kind}({text}{f', reuses={parameter.reuses}' * bool(parameter.reuses)})"
    default: Any = None  # which every optional parameter accepts, and takes to mean the spec's default
    if parameter.kind != "out" and not parameter.optional:
        default = inspect.Parameter.empty
    elif parameter.kind == "dtype":
        default = parameter.default_text
    elif parameter.kind == "scalar" and parameter.default and parameter.default.op == "const":
        default = parameter.default.attr
    return inspect.Parameter(parameter.name, kind, default=default, annotation=_Text(text))


def _returns(spec: Spec) -> str:
    """What the signature cannot say."""
    parameters = spec.parameters.values()
    required = [f"`{one.name}`" for one in parameters if one.kind == "out" and not one.optional]
    lines = [f"Returns {', '.join(required) or 'None'}."]
    for one in parameters:
        if one.kind == "inout":
            lines.append(f"`{one.name}` is updated in place.")
        elif one.kind == "out" and one.optional:
            lines.append(f"`{one.name}=True` returns `{one.name}` too; a tensor passed for it is filled.")
        elif one.optional and one.default and (one.is_tensor or one.default.op != "const"):
            lines.append(f"Without `{one.name}`, it is {one.default_text}.")
    return "\n".join(lines)
