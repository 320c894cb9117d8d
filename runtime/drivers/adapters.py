"""What Vulkan and WebGPU conclude alike from an adapter's kind, vendor and limits."""

import contextlib
import os
from collections.abc import Callable, Iterator
from enum import IntEnum

from deg.compiler.target import Target

Adjust = Callable[[Target], Target]
"""Maps a device's own Target to the one to use, such as WebGPU's default limits."""

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086

MAX_BUFFERS = 31
"""With the uniform buffer, as many descriptors as Vulkan can always push."""

DRIVER_ADVICE = (
    "Install your GPU's driver with its Vulkan support, or for a software one, Mesa's lavapipe "
    "(`apt install libvulkan1 mesa-vulkan-drivers`)."
)


class Kind(IntEnum):
    """Best first."""

    DISCRETE = 0
    INTEGRATED = 1
    OTHER = 2
    SOFTWARE = 3


GUESSED_CORES = {Kind.DISCRETE: 128, Kind.INTEGRATED: 16, Kind.OTHER: 16, Kind.SOFTWARE: 8}


@contextlib.contextmanager
def quiet_listing() -> Iterator[None]:
    """Outside a desktop session, the Mesa layer that sorts adapters by display prints an error as it does."""
    needless = os.environ.keys().isdisjoint(
        {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT"}
    )
    if needless:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if needless:
            os.environ.pop("NODEVICE_SELECT", None)


def shader_target(
    language: str,
    name: str,
    vendor: int,
    *,
    cores: int,
    max_threads: int,
    shared_bytes: int,
    max_buffers: int,
    binding_bytes: int,
    subgroup: int,
) -> Target:
    return Target(
        language,
        name,
        cores=cores,
        max_threads=max_threads,
        shared_bytes=shared_bytes,
        max_buffers=min(max_buffers, MAX_BUFFERS),
        binding_bytes=min(1 << (binding_bytes.bit_length() - 1), 2**31),
        subgroup=subgroup,
        rounds_f16=vendor == NVIDIA,
        loop_limit=65535 if "llvmpipe" in name.lower() else 0,
    )
