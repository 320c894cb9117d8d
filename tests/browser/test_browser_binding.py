"""The table of calls, in the browser."""

import pytest
from binding_table import CALLS, IDS, SPEC, Ones, outcome_for
from harness import build_text

SCRIPT = """
    const [name, tensors, options] = argument;
    for (const [key, [dtype, shape]] of Object.entries(tensors)) {
        options[key] = deg.tensor(Array(shape.reduce((a, b) => a * b, 1)).fill(1), shape, dtype);
    }
    try {
        const results = [deg.ops[name](options)].flat();
        return await Promise.all(results.map(async (one) => [one.dtype, one.shape, (await one.read())[0] ?? null]));
    } catch (error) {
        if (error.name !== "ArgumentError") throw error;
        return error.message;
    }
"""


@pytest.fixture(scope="module")
def js(open_session, tmp_path_factory):
    return open_session(build_text(tmp_path_factory.mktemp("binding"), SPEC))


@pytest.mark.parametrize(("name", "arguments", "expected"), CALLS, ids=IDS)
def test_the_browser(js, name, arguments, expected):
    tensors = {key: list(one) for key, one in arguments.items() if isinstance(one, Ones)}
    options = {key: one for key, one in arguments.items() if key not in tensors}
    assert js.run(SCRIPT, [name, tensors, options]) == outcome_for(name, expected, "a tensor", "true or false")
