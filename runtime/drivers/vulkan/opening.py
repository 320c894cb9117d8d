"""The way in to the Vulkan driver. Nothing of Vulkan is imported until it is opened."""

import dataclasses

from deg.compiler.errors import BackendError
from deg.runtime.driver import ShaderDriver
from deg.runtime.drivers.adapters import DRIVER_ADVICE, Adjust


def open_driver(adjust: Adjust | None = None) -> ShaderDriver:
    """Opens the best adapter. The driver lasts as long as the process."""
    try:
        import vulkan  # noqa: F401
    except ImportError as error:
        raise BackendError(f"Vulkan needs the vulkan package (`pip install vulkan`): {error}") from None
    except OSError:
        raise BackendError(f"The Vulkan loader was not found. {DRIVER_ADVICE}") from None
    from deg.runtime.drivers.vulkan.device import Device
    from deg.runtime.drivers.vulkan.layouts import read_layouts
    from deg.runtime.drivers.vulkan.queue import VulkanDriver

    driver = VulkanDriver(Device(adjust))
    if fragments := read_layouts(driver):
        own = dataclasses.replace(driver.device.adapter.target(), fragments=fragments)
        driver.target = adjust(own) if adjust else own
    return driver
