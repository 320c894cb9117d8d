"""A device that its driver really loses, as when a GPU is reset. losing_driver.c stands between deg and lavapipe."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import has_gpu

pytestmark = pytest.mark.skipif(has_gpu(), reason="sets up a software driver")

SCRIPT = """
import ctypes, sys
import numpy as np
import deg

driver, backend, *actions = sys.argv[1:]
lose_after = ctypes.CDLL(driver).lose_after

def record():
    with device.record():
        deg.ops.advance(x)

for action in actions:
    lose_after(-1)
    device = deg.device(backend, adjust=lambda target: target)
    x = device.zeros(4, "i32")
    deg.ops.advance(x)
    x.numpy()
    device.zeros(4)  # work in flight
    for code in (action, "device.synchronize()", "print(x.numpy())"):
        try:
            exec(code)
        except deg.BackendError as error:
            print(action, "lost" if "device was lost" in str(error) else error)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    library, manifest = folder / "losing.so", folder / "losing.json"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("losing_driver.c")], check=True)
    described = json.loads(next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json")).read_text())
    variables = {"REAL_DRIVER": described["ICD"]["library_path"], "DEG_VULKAN_VALIDATION": "0"}
    variables |= dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(manifest))
    described["ICD"]["library_path"] = str(library)
    manifest.write_text(json.dumps(described))

    def run(*arguments):
        command = [sys.executable, "-c", SCRIPT, library, *arguments]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("backend", "actions"),
    [
        ("vulkan", ["lose_after(0); x.numpy()", "lose_after(0); device.zeros(2**22)"]),
        (
            "webgpu",
            [
                "lose_after(0); device.zeros(2**22)",
                "lose_after(0); x.write([1] * 4)",
                "lose_after(0); deg.ops.advance(x); x.numpy()",
                "lose_after(0); record()",
                "lose_after(1); record()",
            ],
        ),
    ],
)
def test_a_lost_device_gives_errors_and_the_process_ends_well(run, backend, actions):
    done = run(backend, *actions)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"{action} lost" for action in actions for _ in range(3)]


def test_a_webgpu_device_that_is_lost_while_idle_lets_the_process_end(run):
    done = run("webgpu", "device.synchronize(); lose_after(0); sys.exit()")
    assert (done.returncode, done.stderr) == (0, "")
