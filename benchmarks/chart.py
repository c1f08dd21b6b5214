"""Draws the README's chart, docs/speed.svg, from the tables of docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"

WIDTH, AXIS, LONGEST, LINE = 720, 290, 270, 22
# The background is clear, so each colour must show on white and on black.
TEXT, BAR = "#767d87", "#2f81f7"


@dataclass(frozen=True)
class Bar:
    """A time is found by its section's heading, its row's first cell and its column's heading."""

    group: str
    label: str
    section: str
    ours: tuple[str, str]
    theirs: tuple[str, str]


def _row(group: str, label: str, section: str, row: str, ours: str = "shardwise", theirs: str = "FSDP2") -> Bar:
    return Bar(group, label, section, (row, ours), (row, theirs))


GPU, CPU = "One H100", "CPU ranks"
BARS = [
    _row(GPU, "Sharded, 1,024 tokens", "Sharding", "gpu"),
    _row(GPU, "Sharded, 8,192 tokens", "Sharding", "gpu-large"),
    _row(GPU, "Sharded and compiled, 1,024 tokens", "The compiled step", "step-gpu", ours="compile"),
    _row(GPU, "Tensor parallel, 1,024 tokens", "Tensor parallelism", "tp-gpu", theirs="PyTorch"),
    Bar(GPU, "Offloaded, 5.1B parameters", "Offload", ("AutoOffloadPolicy()", "Step"), ("FSDP2", "Step")),
    _row(CPU, "Sharded over 2", "Sharding", "cpu"),
    _row(CPU, "Sharded over 8", "Sharding", "cpu-8"),
    _row(CPU, "Tensor parallel over 4", "Tensor parallelism", "tp-4", theirs="PyTorch"),
]


def figure(page: str, section: str, row: str, column: str) -> float:
    """From the section's first table that has both the row and the column."""
    text = page.partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for cells in rows:
            if cells[0] == row and column in header:
                return float(cells[header.index(column)].replace(",", ""))
    raise LookupError(f"No table under {section!r} has the row {row!r} and the column {column!r}. Update BARS.")


def draw(page: str) -> str:
    times = {bar: [figure(page, bar.section, *cell) for cell in (bar.ours, bar.theirs)] for bar in BARS}
    scale = LONGEST / max(theirs / ours for ours, theirs in times.values())
    bold, right = 'font-weight="bold"', 'text-anchor="end"'
    shapes = [_text(AXIS, 16, "Times as fast as PyTorch", bold), _text(WIDTH - 2, 16, "ms a step", f"{bold} {right}")]
    y = 16
    for group, bars in groupby(BARS, lambda bar: bar.group):
        shapes.append(_text(2, y, group, bold))
        for bar in bars:
            y += LINE
            ours, theirs = times[bar]
            ratio = theirs / ours
            length = round(ratio * scale)
            shapes += [
                _text(14, y, bar.label),
                f'<rect x="{AXIS}" y="{y - 12}" width="{length}" height="15" rx="2" fill="{BAR}"/>',
                _text(AXIS + length + 6, y, f"{ratio:.{2 if ratio < 1.2 else 1}f}", bold),
                _text(WIDTH - 2, y, f"{theirs:,.0f} → {ours:,.0f}", right),
            ]
        y += LINE + 6
    even = AXIS + round(scale)
    shapes.append(f'<path d="M{even} 22V{y - 18}" stroke="{TEXT}" stroke-width="1.5" stroke-dasharray="3 3"/>')
    shapes.append(_text(even, y - 4, "PyTorch = 1", 'text-anchor="middle"'))
    size = f'width="{WIDTH}" height="{y + 2}" viewBox="0 0 {WIDTH} {y + 2}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14" fill="{TEXT}">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style and " "}{style}>{escape(words)}</text>'


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw((DOCS / "benchmarks.md").read_text("utf-8")), "utf-8")
