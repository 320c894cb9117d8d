"""The disk cache of compiled code. It only saves time: whatever goes wrong with it, the entry is built again."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

KeyParts = Sequence[str | bytes]
"""Everything that an entry depends on: its kind, the source, the options and the version of the tool."""

DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("DEG_CACHE_DIR") or platformdirs.user_cache_dir("deg")).absolute()


def load(key_parts: KeyParts) -> bytes | None:
    """The entry, or None if it is absent or damaged."""
    entry = _read(cache_folder() / _name(key_parts, ".bin"))
    digest, content = entry[:DIGEST_BYTES], entry[DIGEST_BYTES:]
    return content if digest == hashlib.sha256(content).digest() else None


def store(key_parts: KeyParts, content: bytes) -> None:
    with contextlib.suppress(OSError):
        _write(cache_folder() / _name(key_parts, ".bin"), hashlib.sha256(content).digest() + content)


def cached_bytes(key_parts: KeyParts, build: Callable[[], bytes]) -> bytes:
    content = load(key_parts)
    if content is None:
        content = build()
        store(key_parts, content)
    return content


def cached_file(key_parts: KeyParts, suffix: str, build: Callable[[], bytes]) -> Path:
    """A file that holds just what `build` gives, for tools that want a path. It lasts as long as the process."""
    content = cached_bytes(key_parts, build)
    name = _name([*key_parts, "file"], suffix)
    try:
        return _file_holding(content, cache_folder() / name)
    except OSError:
        return _file_holding(content, _temporary_folder() / name)


def _name(key_parts: KeyParts, suffix: str) -> str:
    digest = hashlib.sha256()
    for part in key_parts:
        # Each part is hashed alone, so that moving text from one to the next changes the key.
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:40] + suffix


def _file_holding(content: bytes, path: Path) -> Path:
    if not content or _read(path) != content:
        _write(path, content)
    return path


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _write(path: Path, content: bytes) -> None:
    """Another process sees the old file or the whole new one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


@functools.cache
def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="deg-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
