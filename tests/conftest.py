"""Chooses the devices that the tests run on: a GPU if there is one, else Triton's interpreter and lavapipe."""

import os
import shutil
import tempfile

import pytest
from support import BACKENDS, COMPILED_BACKENDS, SHADER_BACKENDS, has_gpu, load_text

import deg


def pytest_configure(config):
    # These are read as the drivers start, and the commands that tests run inherit them.
    if not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("DEG_VULKAN_VALIDATION", "1")
    os.environ["DEG_VERIFY"] = "1"
    os.environ.pop("DEG_BACKEND", None)
    if not hasattr(config, "workerinput"):  # parallel workers share the first process's folder
        folder = os.environ["DEG_CACHE_DIR"] = tempfile.mkdtemp(prefix="deg-tests-")
        os.environ["DEG_TUNING_DIR"] = os.path.join(folder, "tuning")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _started(name):
    """A backend that is missing raises here, so it fails its tests and is never skipped."""
    deg.device(name)
    return name


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each backend."""
    return _started(request.param)


@pytest.fixture(params=COMPILED_BACKENDS)
def compiled_backend(request):
    """The name of each backend that runs generated code."""
    return _started(request.param)


@pytest.fixture(params=SHADER_BACKENDS)
def shader_backend(request):
    return _started(request.param)


@pytest.fixture
def load():
    """A function from the text of a spec file to its kernels."""
    return load_text
