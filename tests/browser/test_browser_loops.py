"""A loop whose length is on the device has barriers, and a browser must see that every thread reaches them."""

import numpy as np
from harness import build_text

SPEC = """
@kernel(batch=B, dynamic=[S, N], distinct=[slot])
@case(S=3, D=4, N=3, slot=[2, 0], start=[0, 1, 3])
def rotate(x: f32[S, D], pool: inout(f32[N, D]), slot: i32[B], start: i32[B + 1]):
    s: state(f32[B, D])
    s[b, d] = pool[slot[b], d]
    for t in range(start[b], start[b + 1]):
        s[b, d] = s[b, (d - 1) % D] + x[t, d]
    pool[slot[b], d] = s[b, d]
"""
SCRIPT = """
    const [x, pool] = [0, 1].map(() => deg.tensor(argument, [3, 4], "f32"));
    const start = deg.tensor([0, 0, 0], [3], "i32");
    const graph = deg.record(() => deg.ops.rotate(x, pool, [2, 0], start));
    start.write([0, 1, 3]);
    graph.replay();
    return [...(await pool.read())];
"""


def test_a_recorded_loop_takes_the_lengths_of_its_replay(open_session, tmp_path):
    x = np.arange(12.0).reshape(3, 4) ** 2
    want = [np.roll(np.roll(x[0], 1) + x[1], 1) + x[2], x[1], np.roll(x[2], 1) + x[0]]
    assert open_session(build_text(tmp_path, SPEC)).run(SCRIPT, x.ravel().tolist()) == np.ravel(want).tolist()
