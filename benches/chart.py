"""Draws how many times faster than its strongest peer this crate is, in each case of a scoreboard run.

    ./dev bench | tee bench.log
    python3 benches/chart.py bench.log docs/images/speed.png

It needs matplotlib.
"""

import csv
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Milliseconds by suite, case, pass and side.
Times = dict[tuple[str, str, str, str], float]

PEERS = {
    "dense": ("cudnn", "cuDNN"),
    "flex": ("flex", "FlexAttention"),
    "packed": ("fa2", "FlashAttention-2"),
    "decode": ("cudnn", "cuDNN"),
}
PASSES = [("fwd", "forward", "#d9480f", -0.2), ("bwd", "backward", "#1864ab", 0.2)]


def read(log: Path) -> Times:
    rows = csv.reader(log.read_text().splitlines())
    return {(row[0], row[1], row[2], row[3]): float(row[4]) for row in rows if len(row) == 5 and row[0] in PEERS}


def draw(axes: Axes, suite: str, times: Times) -> None:
    peer, peer_name = PEERS[suite]
    cases = list(dict.fromkeys(case for of_suite, case, _, _ in times if of_suite == suite))
    for short, name, colour, shift in PASSES:
        if (suite, cases[0], short, peer) in times:
            ratios = [times[suite, case, short, peer] / times[suite, case, short, "ours"] for case in cases]
            bars = axes.barh([row + shift for row in range(len(cases))], ratios, 0.4, color=colour, label=name)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_title(f"{suite}: speed over {peer_name}", loc="left")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def main(log: Path, image: Path) -> None:
    times, figure = read(log), Figure(figsize=(11, 7), layout="constrained")
    panels = figure.subplot_mosaic([["dense", suite] for suite in list(PEERS)[1:]], height_ratios=[7, 2, 3])
    for suite in PEERS:
        draw(panels[suite], suite, times)
    figure.legend(*panels["dense"].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
