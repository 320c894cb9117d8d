"""What some SPIR-V needs of a Vulkan device, read from the capabilities that it declares."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np


class Feature(NamedTuple):
    name: str
    struct: int = 0
    """Its struct's `sType`, or 0 for VkPhysicalDeviceFeatures."""
    member: int = 0
    """Among the flags of that struct."""
    extension: str = ""
    matrices: str = ""
    """The operands of the cooperative matrices that come with it."""


_BFLOAT16 = "VK_KHR_shader_bfloat16"
_OF_CAPABILITY = {
    1: [],  # Shader
    9: [Feature("shaderFloat16", 1000082000, 0, matrices="f16")],
    10: [Feature("shaderFloat64", 0, 39)],
    22: [Feature("shaderInt16", 0, 41)],
    61: [],  # GroupNonUniform
    65: [],  # GroupNonUniformShuffle
    4433: [Feature("storageBuffer16BitAccess", 1000083000, 0)],
    5116: [Feature("shaderBFloat16Type", 1000141000, 0, _BFLOAT16)],
    5118: [Feature("shaderBFloat16CooperativeMatrix", 1000141000, 2, _BFLOAT16, "bf16")],
    # Once the model is on, every shader's atomics need the scope of the device.
    5345: [Feature("vulkanMemoryModel", 1000211000, 0), Feature("vulkanMemoryModelDeviceScope", 1000211000, 1)],
    5346: [],  # VulkanMemoryModelDeviceScope
    6022: [
        Feature("cooperativeMatrix", 1000506000, 0, "VK_KHR_cooperative_matrix"),
        Feature("subgroupSizeControl", 1000225002, 0),
        Feature("computeFullSubgroups", 1000225002, 1),
    ],
}
_HEADER_WORDS, _OP_CAPABILITY = 5, 2 << 16 | 17

COMPONENT_TYPES = {"f16": 0, "bf16": 1000141000}
"""As VkComponentTypeKHR."""


def features_of(shaders: Iterable[bytes]) -> list[Feature]:
    capabilities = {one for shader in shaders for one in _capabilities(shader)}
    return [feature for one in sorted(capabilities) for feature in _OF_CAPABILITY[one]]


def _capabilities(shader: bytes) -> Iterator[int]:
    """They are a module's first instructions."""
    words, at = np.frombuffer(shader, "<u4"), _HEADER_WORDS
    while words[at] == _OP_CAPABILITY:
        yield int(words[at + 1])
        at += 2
