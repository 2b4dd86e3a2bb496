"""The README's chart, from the rows of one run of the programs suite."""

import matplotlib.pyplot as plt

from harness import duration

COLOURS = {"tensorhaul": "#0b6bcb", "safetensors, its best route": "#9aa3ad"}


def draw(rows, path):
    """Each row has its own scale, on which its slower bar is full."""
    rows = [row for row in rows if row["peers"]]
    plt.rcParams.update({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "tensorhaul"})
    figure, axes = plt.subplots(figsize=(8, 0.5 * len(rows) + 0.9), layout="constrained")
    handles = {}
    for place, row in enumerate(rows):
        rival = min(time for label, time in row["peers"].items() if label.startswith("safetensors"))
        scale = max(rival, row["ours"], *row["limits"].values())
        bars = zip(COLOURS.items(), (row["ours"], rival), (-0.2, 0.2), strict=True)
        for (label, colour), time, shift in bars:
            handles[label] = axes.barh(place + shift, time / scale, 0.38, color=colour)
            axes.text(1.02, place + shift, duration(time), va="center", size=9)
        axes.text(1.3, place, f"{rival / row['ours']:.1f}x", va="center", ha="right", weight="bold")
        for limit in sorted(row["limits"].values())[:1]:
            span = (place - 0.42, place + 0.42)
            handles["the raw operation"] = axes.vlines(limit / scale, *span, color="#d9480f")
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.set(xlim=(0, 1.31), xticks=[], ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.suptitle("Median time; shorter is faster", size=11)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
