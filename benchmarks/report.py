"""Writes the tables and the chart of docs/performance.md from the results of `speed.py`.

python benchmarks/report.py benchmarks/h100.json
"""

import html
import json
import math
import re
import sys
from pathlib import Path

from workloads import OTHERS, QUANTISED, SERVING, WORKLOADS, Workload

DOCS = Path(__file__).parent.parent / "docs"
BACKENDS = {"triton": ("Triton", "#1b6fc2"), "vulkan": ("Vulkan", "#c8501e"), "webgpu": ("WebGPU", "#2b8a57")}

Times = dict[str, dict[str, float]]

_LEFT, _OCTAVE, _LINE, _TOP = 330, 70, 19, 62
_LOWEST, _HIGHEST = -2, 5  # the chart's axis, as powers of two


def best_peer(times: dict[str, float]) -> tuple[str, float] | None:
    peers = [(name, time) for name, time in times.items() if name not in ("floor", "ggml", *BACKENDS)]
    return min(peers, key=lambda peer: peer[1], default=None)


def figure(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}"


def table(workloads: list[Workload], results: Times) -> str:
    names = [work.name for work in workloads if work.name in results]
    columns = {"ggml": "ggml"} if any("ggml" in results[name] for name in names) else {}
    columns |= {backend: label for backend, (label, _) in BACKENDS.items()}
    lines = [
        f"| Workload | Floor | Best peer | {' | '.join(columns.values())} |",
        "|---|" + "--:|" * (len(columns) + 2),
    ]
    for name in names:
        times, peer = results[name], best_peer(results[name])
        ours = [figure(times[backend]) if backend in times else "" for backend in columns]
        cells = [name, figure(times["floor"]), f"{peer[0]} {figure(peer[1])}" if peer else "", *ours]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results: Times) -> str:
    """A dot for each backend's time over the best peer's, or over the floor where there is no peer."""
    names = [work.name for work in WORKLOADS if work.name in results]
    width, bottom = _LEFT + _OCTAVE * (_HIGHEST - _LOWEST) + 30, _TOP + _LINE * len(names)

    def x_of(ratio: float) -> str:
        return f"{_LEFT + _OCTAVE * (min(max(math.log2(ratio), _LOWEST), _HIGHEST) - _LOWEST):.0f}"

    parts = [f'<rect width="{width}" height="{bottom + 10}" fill="#fff"/>']
    parts.append('<text x="10" y="20" font-weight="bold">Time over the best peer (*: the floor); left is faster</text>')
    for place, (label, colour) in enumerate(BACKENDS.values()):
        parts.append(f'<text x="{width - 270 + 85 * place}" y="20" fill="{colour}">● {label}</text>')
    for power in range(_LOWEST, _HIGHEST + 1):
        x, shade = x_of(2**power), "#ddd" if power else "#333"
        parts.append(f'<path d="M{x} {_TOP - 12}V{bottom}" stroke="{shade}"/>')
        parts.append(f'<text x="{x}" y="{_TOP - 18}" text-anchor="middle">{2**power:g}×</text>')
    for row, name in enumerate(names):
        times, y = results[name], _TOP + _LINE * row
        peer = best_peer(times)
        parts.append(
            f'<text x="{_LEFT - 14}" y="{y + 4}" text-anchor="end">{html.escape(name)}{" *" * (not peer)}</text>'
        )
        for backend, (_, colour) in reversed(BACKENDS.items()):
            x = x_of(times[backend] / (peer[1] if peer else times["floor"]))
            parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}" fill-opacity="0.85"/>')
    font = 'font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 10}" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def main(path: Path) -> None:
    results = json.loads(path.read_text())
    host = [
        "| Call | Host time, µs |",
        "|---|--:|",
        *(f"| {name} | {time} |" for name, time in results["host"].items()),
    ]
    tables = {
        "main": table(WORKLOADS, results["times"]),
        "quantised": table(QUANTISED, results["times"]),
        "serving": table(SERVING, results["times"]),
        "others": table(OTHERS, results["times"]),
        "host": "\n".join(host),
    }
    page = DOCS / "performance.md"
    marked = re.compile(r"<!-- table: (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    text = marked.sub(
        lambda found: f"<!-- table: {found[1]} -->\n{tables[found[1]]}\n<!-- end -->", page.read_text("utf-8")
    )
    page.write_text(text, "utf-8")
    (DOCS / "performance.svg").write_text(chart(results["times"]), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
