"""`deg.patch`: runs a transformers model on deg's kernels, by what each of its modules does.

recognition   says which modules compute a known formula, by their structure and a probe of a `ghosts` copy
survey        runs a ghost of the whole model, to see what else is computed and where
sites         is the `forward` that a patched module gets. It runs one of the `layers`, `mixers` or `inputs`.
inline        catches the sums and products that any other module calls as functions
attention     is an implementation for transformers' attention interface, with its `masks` and `packing`
operations    pairs each kernel with its formula in torch, which gives it gradients
patch         puts these together, and `comparison` tests the result
"""

from deg.integrations.patching.patch import Patch, patch_model

__all__ = ["Patch", "patch_model"]
