"""What each library kernel should give, in plain PyTorch and in f64. Nothing here goes through deg's compiler.

A formula takes a call's arguments as one namespace, and returns the tensors that the kernel writes.
"""

from types import SimpleNamespace

import gguf
import numpy as np
import torch

from deg.blocks import Blocks
from deg.checking import compare, tolerances_for

from .of_attention import *  # noqa: F403
from .of_decoding import *  # noqa: F403
from .of_recurrences import *  # noqa: F403
from .of_rows import *  # noqa: F403

_TORCH_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def assert_follows_formula(formula, trial, got):
    tolerances = tolerances_for(trial.program, trial.case)
    wanted = _expected(formula, trial.arguments)
    assert wanted.keys() == got.keys()
    for name, want in wanted.items():
        compare(got[name], want, tolerances[name], name)


def _expected(formula, arguments):
    """The formula's results for NumPy arguments, which include the outputs and every optional input."""
    a = SimpleNamespace(**{key: _tensor(value) for key, value in arguments.items()})
    a.type_of = lambda key: _TORCH_TYPES[arguments[key].dtype.name]
    a.rounded = lambda value, like: value.to(a.type_of(like)).double()
    a.get = lambda key, default: arguments.get(key, default)
    return {key: value.numpy().astype(arguments[key].dtype) for key, value in formula(a).items()}


def _tensor(value):
    if isinstance(value, Blocks):
        value = gguf.dequantize(value.raw, gguf.GGMLQuantizationType[value.format.name.upper()])
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value.astype({"b": bool, "i": np.int64, "u": np.int64}.get(value.dtype.kind, np.float64)))
