import json

import pytest
from click.testing import CliRunner

from deg.backends import tuning
from deg.commands import tune as command

SIZES = ["--set", "T=f32", "--set", "W=f32", "--set", "M=8", "--set", "N=32", "--set", "K=32"]


@pytest.fixture
def choices(tmp_path, monkeypatch):
    """Runs the command, and gives what it stored."""
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path))

    def run():
        result = CliRunner().invoke(command.tune, ["-k", "linear", "-b", "webgpu", *SIZES], catch_exceptions=False)
        (path,) = tmp_path.iterdir()
        assert result.exit_code == 0 and str(path) in result.output
        return json.loads(path.read_text())["choices"]

    return run


def test_the_fastest_tile_with_the_same_bits_is_stored(choices, monkeypatch):
    """The tiles really run. Their times are made up, and the fastest is made to give other bits."""
    tried, attempt = [], command.Search.attempt

    def rigged(search, key, numbers):
        tried.append(list(numbers))
        if len(tried) > 3:
            return [], 9.0
        bits, _ = attempt(search, key, numbers)
        return [(bits, 1.0), ([b"other", *bits[1:]], 0.1), (bits, 0.5)][len(tried) - 1]

    monkeypatch.setattr(command.Search, "attempt", rigged)
    assert choices() == {"contract 1 x 1 x f32 8 x 32 x 32": tried[2]}
