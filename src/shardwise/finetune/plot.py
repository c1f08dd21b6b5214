"""Losses against steps, as an SVG file. Drawn here, since a plotting library takes seconds to import."""

import math
from pathlib import Path

import numpy as np

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 64, WIDTH - 28, 40, HEIGHT - 48
COLOURS = ("#0072b2", "#d55e00")  # which colour-blind eyes tell apart too
MOST_POINTS, MOST_DOTS = 1000, 40


def write_plot(path: Path, curves: dict[str, list[tuple[int, float]]]) -> None:
    if not curves:
        return
    lines = {name: _thinned(np.array(points, float)) for name, points in curves.items()}
    every = np.concatenate(list(lines.values()))
    steps, losses = _ticks(0, every[:, 0].max(), least_gap=1), _ticks(every[:, 1].min(), every[:, 1].max(), 1e-3)

    def x(step: float) -> str:
        return f"{np.interp(step, steps[[0, -1]], [LEFT, RIGHT]):.1f}"

    def y(loss: float) -> str:
        return f"{np.interp(loss, losses[[0, -1]], [BOTTOM, TOP]):.1f}"

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for loss in losses:
        parts.append(f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:.6g}</text>')
    parts += [f'<text x="{x(step)}" y="{BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>' for step in steps]
    parts.append(f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 10}" text-anchor="middle">step</text>')
    parts.append(f'<text x="{LEFT}" y="22">loss per token</text>')
    for index, ((name, points), colour) in enumerate(zip(lines.items(), COLOURS, strict=False)):
        places = [(x(step), y(loss)) for step, loss in points]
        listed = " ".join(map(",".join, places))
        parts.append(f'<polyline points="{listed}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(places) <= MOST_DOTS:
            parts += [f'<circle cx="{at}" cy="{height}" r="2.5" fill="{colour}"/>' for at, height in places]
        parts.append(f'<text x="{RIGHT - 150 + 90 * index}" y="22" fill="{colour}">{name}</text>')
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    path.write_text("\n".join([opening, *parts, "</svg>\n"]))


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long curve as the means of its stretches."""
    return np.array([part.mean(axis=0) for part in np.array_split(points, min(len(points), MOST_POINTS))])


def _ticks(low: float, high: float, least_gap: float) -> np.ndarray:
    """Round numbers from at most `low` to at least `high`."""
    rough = max((high - low) / 6, least_gap, abs(high) * 1e-4)
    gap = next(gap for factor in (1, 2, 5, 10) if (gap := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    first = math.floor(low / gap)
    return np.arange(first, max(math.ceil(high / gap), first + 1) + 1) * gap
