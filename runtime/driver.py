"""What the runtime needs of a shader driver. A driver knows bytes, shaders and dispatches, and nothing of specs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from deg.backends.code import Shader
from deg.compiler.target import Target


class Memory(Protocol):
    """Device memory. It returns to its driver's pool when it is dropped. Work in flight is not disturbed."""

    size: int
    """In bytes: at least what was asked for, at least 16, and a multiple of 16."""


class Range(NamedTuple):
    memory: Memory
    offset: int
    """A multiple of `ShaderDriver.alignment`."""
    size: int
    """A multiple of 16, from 16 to `Target.binding_bytes`."""


class Dispatch(NamedTuple):
    shader: Shader
    parameters: bytes
    """The uniform's words after the first two, which the driver fills in."""
    ranges: tuple[Range, ...]
    """One for each of `shader.bindings`."""
    groups: int
    """From 1 to 2**31 - 1. The driver arranges them in a grid that the device accepts."""
    work: float = 0
    """An estimate of the multiply-adds in all, by which the driver splits long work for a desktop's watchdog."""


class Recording(Protocol):
    def replay(self) -> None: ...


class ShaderDriver(Protocol):
    """Work takes effect in the order of the calls. Each method is thread-safe, and fails with BackendError."""

    target: Target
    software: bool
    """Whether it runs on the CPU."""
    capacity: int | None
    """The bytes of the device's memory, if its API says."""
    alignment: int
    exclusive_writes: bool
    """Whether a Memory that a dispatch writes may be bound again only as writable, on a range apart (WebGPU)."""

    def allocate(self, size: int) -> Memory:
        """Its contents are undefined."""

    def clear(self, memory: Memory) -> None: ...

    def write(self, memory: Memory, offset: int, data: memoryview) -> None:
        """The offset and the length are multiples of 4."""

    def read(self, memory: Memory, offset: int, size: int) -> memoryview:
        """Waits for earlier work. The offset and the size are multiples of 4."""

    def submit(self, dispatches: Sequence[Dispatch]) -> None:
        """Need not wait, nor even start the work before the next `read` or `synchronize`."""

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        """Runs nothing. The recording keeps the memory that it uses alive."""

    def synchronize(self) -> None: ...
