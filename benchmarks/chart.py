"""Draws what peers.py has recorded: python benchmarks/chart.py RESULTS.jsonl OUT.svg

The background is clear, and the colours have enough contrast on both light and dark pages.
"""

import argparse
from pathlib import Path

import matplotlib as mpl
import results
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_RIVALS = {"stock": "llama.cpp", "peer": "ik_llama.cpp"}
_INK = "#7b828c"
_COLOURS = ("#3b82d6", "#d9730d", "#2f9e6e", "#b565c9", "#d6566b", "#a08c1c")
_STYLE = {
    **dict.fromkeys(["text.color", "xtick.color", "ytick.color", "axes.edgecolor"], _INK),
    **{f"axes.spines.{edge}": False for edge in ("left", "right", "top", "bottom")},
    "font.size": 9,
    "ytick.major.size": 0,
    "svg.fonttype": "none",
    "svg.hashsalt": "tenuto",  # the same results give the same file
}


def draw(table):
    models = list(dict.fromkeys(model for model, _ in table))
    rivals = [rival for rival in _RIVALS if any(rival in rows for rows in table.values())]
    if not rivals or len(models) > len(_COLOURS):
        raise SystemExit(f"A chart needs a rival's results, and at most {len(_COLOURS)} models.")
    colours = dict(zip(models, _COLOURS, strict=False))
    places, labels = _places(table, models)
    figure = Figure((7.5, 1 + 0.135 * max(places.values())), layout="constrained")
    panels = figure.subplots(1, len(rivals), sharex=True, sharey=True, squeeze=False)[0]
    for panel, rival in zip(panels, rivals, strict=True):
        for (model, name), rows in table.items():
            if row := rows.get(rival):
                bar = panel.barh(places[model, name], row.ratio, 0.82, color=colours[model])
                panel.bar_label(bar, fmt="{:.2f}", padding=3, fontsize=7.5)
        panel.axvline(1, color=_INK, linewidth=0.8, linestyle=(0, (3, 2)))
        panel.set_title(f"Times as fast as {_RIVALS[rival]}", loc="left", fontsize=10)
        panel.set_xticks([1], ["equal"])
        panel.margins(x=0.12, y=0.01)
    panels[0].set_yticks(list(labels.values()), list(labels))
    panels[0].invert_yaxis()
    keys = [Patch(color=colour, label=model) for model, colour in colours.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _places(table, models):
    """Of each bar, and of the label of each row's group of bars."""
    places, labels, top = {}, {}, 0
    for name in dict.fromkeys(name for _, name in table):
        bars = [(model, name) for model in models if (model, name) in table]
        places |= {bar: place for place, bar in enumerate(bars, top)}
        labels[name] = top + (len(bars) - 1) / 2
        top += len(bars) + 1
    return places, labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="ends in .svg or .png")
    arguments = parser.parse_args()
    with mpl.rc_context(_STYLE):
        chart = draw(results.compare(results.read(arguments.results)))
        chart.savefig(arguments.out, dpi=160, transparent=True, metadata={"Date": None})
