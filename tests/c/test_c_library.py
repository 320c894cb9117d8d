"""The library's cases through the C host, on a build for this device, have the bits of Python's runtime.

As a script, it does the same for a product on whichever driver the environment names.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from c_driver import Host, Refused, build
from calls import assert_same_bits
from support import ROOT, has_gpu, library

import deg
from deg import checking
from deg.backends.build import profiles
from deg.compiler.front.cases import variant_of
from deg.runtime import trace

RECENT_TOOLS = Path(os.environ.get("DEG_TEST_TOOLS", ROOT / ".tools"))
SLOW = bool(os.environ.get("DEG_TEST_SLOW"))


def chosen_trials(*wanted):
    """For each kernel's name and test of a case, the first case that passes it."""
    cases = [(name, next(filter(test, library()[name].cases))) for name, test in wanted]
    return [checking.Trial(deg.ops[name], library()[name], case) for name, case in cases]


def assert_the_runtimes_bits(host, trial, without=()):
    arguments = {name: one for name, one in trial.arguments.items() if name not in without}
    got = host.call(trial.spec.name, **arguments)
    want = checking.run(trial.kernel, trial.spec, arguments, "vulkan")
    assert got.keys() == want.keys()
    for name in want:
        assert_same_bits(got[name], want[name], f"`{name}` of {trial.spec.name} {variant_of(trial.spec, trial.case)}")


def hold_to_the_runtime(folder, trials):
    """Builds just the variants that the trials use."""
    with trace.trace(folder / "calls.json"):
        for trial in trials:
            checking.run(trial.kernel, trial.spec, trial.arguments, "vulkan")
    with Host(build(folder, "--from", folder / "calls.json", "--target", "native")) as host:
        for trial in trials:
            assert_the_runtimes_bits(host, trial)


def in_f16(case):
    return case.types.get("T") == "f16"


def test_a_few_kernels(tmp_path):
    wanted = [(name, in_f16) for name in ("rms_norm", "ragged_conv")]
    hold_to_the_runtime(tmp_path, chosen_trials(*wanted, ("linear_small", lambda case: case.formats)))


@pytest.mark.skipif(not SLOW, reason="takes many minutes; set DEG_TEST_SLOW=1")
@pytest.mark.parametrize("name", library())
def test_every_case_with_and_without_its_optional_tensors(name, tmp_path):
    spec = library()[name]
    optional = [one.name for one in spec.parameters.values() if one.is_tensor and one.optional]
    with Host(build(tmp_path, "-k", name, "--target", "native")) as host:
        for case in spec.cases:
            for without in dict.fromkeys([(), tuple(optional)]):
                assert_the_runtimes_bits(host, checking.Trial(deg.ops[name], spec, case), without)


def test_cooperative_matrices():
    """On lavapipe there is no validation, since Debian 12's layers are older than the extension."""
    drivers = list(RECENT_TOOLS.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not drivers and not os.environ.get("CI"):
        pytest.skip("needs conda-forge's lavapipe, which scripts/setup installs if it finds micromamba or conda")
    settings = {"PATH": f"{RECENT_TOOLS / 'bin'}{os.pathsep}{os.environ['PATH']}", "DEG_VULKAN_VALIDATION": "0"}
    settings |= {"PYTHONPATH": os.pathsep.join(sys.path)} | ({} if has_gpu() else {"VK_ICD_FILENAMES": str(drivers[0])})
    done = subprocess.run([sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "matrices: True\n" in done.stdout
    assert "needs that driver's layout of cooperative matrices" in done.stdout


def print_refusal_of_another_layout(folder):
    own = deg.device("vulkan").target
    others = tuple(dataclasses.replace(one, sums=one.sums[::-1]) for one in own.fragments)
    (folder / "gpu.json").write_text(
        json.dumps(profiles.describe({"vulkan": dataclasses.replace(own, fragments=others)}))
    )
    with (
        pytest.raises(Refused) as refusal,
        Host(build(folder, "--from", folder / "calls.json", "-t", folder / "gpu.json")),
    ):
        pass
    print(refusal.value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        hold_to_the_runtime(Path(place), chosen_trials(("linear", in_f16)))
        kernels = json.loads(Path(place, "spirv/manifest.json").read_text())["kernels"]
        print("matrices:", "exactSubgroup" in json.dumps(kernels))
        print_refusal_of_another_layout(Path(place))
