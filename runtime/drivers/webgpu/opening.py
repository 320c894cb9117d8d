"""The way in to the WebGPU driver. Nothing of wgpu is imported until it is opened."""

from deg.compiler.errors import BackendError
from deg.runtime.driver import ShaderDriver
from deg.runtime.drivers.adapters import Adjust


def open_driver(adjust: Adjust | None = None) -> ShaderDriver:
    """Opens the best adapter. The driver lasts as long as the process."""
    try:
        import wgpu.backends.wgpu_native  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(f"WebGPU needs the wgpu package (`pip install wgpu`), which did not load: {error}") from None
    from deg.runtime.drivers.webgpu.device import Device
    from deg.runtime.drivers.webgpu.queue import WebGPUDriver

    return WebGPUDriver(Device(adjust))
