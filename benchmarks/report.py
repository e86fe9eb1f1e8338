"""Turns figures into Markdown tables and a chart."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any

Figures = list[dict[str, Any]]

_RATIOS = [
    ("jaxgen", "baseline"),
    ("jaxgen", "transformers"),
    ("jaxgen", "ctranslate2"),
    ("jaxgen-int8", "jaxgen"),
    ("jaxgen-int8", "ctranslate2-int8"),
]


@dataclasses.dataclass(frozen=True)
class Row:
    """One figure."""

    name: str
    value: float
    unit: str = "x"

    def cells(self) -> list[str]:
        return [self.name, f"{self.value:.{0 if isinstance(self.value, int) else 2}f}{self.unit}"]


def line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(map(line, (header, ["---"] * len(header), *rows)))


def machine_line(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['device']}, reading memory at {machine['bytes_per_second'] / 1e9:.0f} GB/s; {versions}.\n"


def speed_table(figures: Figures, engines: list[str]) -> str:
    rows = [[row["name"], row["shape"], *(f"{row[e]['tokens_per_second']:.1f}" for e in engines)] for row in figures]
    return table(["Tokens per second", "Batch x prompt", *engines], rows)


def ratio_table(figures: Figures, engines: list[str]) -> str:
    pairs = [pair for pair in _RATIOS if set(pair) <= set(engines)]
    columns = [[row[a]["tokens_per_second"] / row[b]["tokens_per_second"] for row in figures] for a, b in pairs]
    rows = [[row["name"], *(f"{column[i]:.2f}" for column in columns)] for i, row in enumerate(figures)]
    rows.append(["Geometric mean", *(f"{statistics.geometric_mean(column):.2f}" for column in columns)])
    return table(["Ratio", *(f"{a} / {b}" for a, b in pairs)], rows)


def cost_table(figures: Figures, engines: list[str]) -> str:
    def cell(figure: dict[str, Any]) -> str:
        same = "" if figure["agrees"] is None else f", {figure['agrees']:.0%}"
        return f"{figure['first_call_seconds']:.1f} s, {figure['peak_bytes'] / 1e9:.2f} GB{same}"

    header = f"First call, peak host memory, rows equal to {engines[0]}'s"
    return table([header, *engines], [[row["name"], *(cell(row[engine]) for engine in engines)] for row in figures])


def bandwidth_table(figures: Figures, engines: list[str], machine: dict[str, Any], itemsize: int) -> str:
    def share(row: dict[str, Any], engine: str) -> str:
        size = row["weights"] * (1 if engine.endswith("int8") else itemsize)
        return f"{size * row[engine]['tokens_per_second'] / machine['bytes_per_second']:.0%}"

    rows = [[row["name"], *(share(row, engine) for engine in engines)] for row in figures if row["weights"]]
    return table(["Share of memory bandwidth", *engines], rows)


def draw_chart(figures: Figures, engines: list[str], machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    engines = [engine for engine in engines if engine != "baseline"]
    base = "transformers" if "transformers" in engines else engines[0]
    colours = {"jaxgen": "#1f5fbf", "ctranslate2": "#d9822b", "transformers": "#808080"}
    figure = Figure(figsize=(8, 1.2 + 0.16 * len(figures) * (len(engines) + 1)), layout="constrained")
    axes = figure.subplots()
    for place, engine in enumerate(engines):
        ratios = [row[engine]["tokens_per_second"] / row[base]["tokens_per_second"] for row in figures]
        offsets = [index * (len(engines) + 1) + place for index in range(len(figures))]
        alpha = 0.45 if engine.endswith("int8") else 1.0
        bars = axes.barh(offsets, ratios, 0.9, label=engine, color=colours[engine.removesuffix("-int8")], alpha=alpha)
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    middles = [index * (len(engines) + 1) + (len(engines) - 1) / 2 for index in range(len(figures))]
    axes.set_yticks(middles, [row["name"] for row in figures])
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set_xlabel(f"Speed over {base} ({machine['device']})")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
