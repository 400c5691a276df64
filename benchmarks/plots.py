"""The plots of docs/results."""

import re

from matplotlib.figure import Figure

from . import targets

_LEFT_OUT = ("scaling", "lstm", "families", "few_rows", "host", "interfaces")
_HEADLINE = r"^(BERT-base|GPT-2|SmolLM2-135M|T5-small|Whisper-tiny), (?!8 x 32|900).*fp32(?!.*LoRA)"


def ratios(hardware: str, groups: dict[str, list[dict]]) -> Figure:
    rows = [row for group, own in groups.items() if group not in _LEFT_OUT for row in own]
    rows = [row for row in rows if targets.times(row)]
    figure = Figure(figsize=(10, 1.2 + 0.19 * len(rows)), dpi=80, layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.scatter(
        [targets.over("eager$")(row) for row in rows], places, s=42, color="silver", label="eager"
    )
    axes.scatter([targets.over("")(row) for row in rows], places, s=14, label="the fastest peer")
    labels = [f"{row['group'].replace('_', '-')}: {row['work']}" for row in rows]
    axes.set_yticks(
        places, [x.replace("forward and backward", "both passes") for x in labels], size=8
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(ylim=(len(rows), -1), xlabel="the peer's time over ours: we win right of the line")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=2, title=hardware, frameon=False)
    return figure


def headline(hardware: str, groups: dict[str, list[dict]]) -> Figure:
    """The README's rows: whole models beside the fastest runtime that is not eager."""
    rows = [row for group in ("inference", "training", "generation") for row in groups[group]]
    rows = [x for x in rows if targets.times(x, "(?!eager)") and re.search(_HEADLINE, x["work"])]
    figure = Figure(figsize=(9, 1.1 + 0.3 * len(rows)), dpi=100, layout="constrained")
    axes = figure.subplots()
    peers = [min(targets.times(row).items(), key=lambda peer: peer[1]) for row in rows]
    ratios = [ms / row["ms"]["ours"] for row, (_, ms) in zip(rows, peers, strict=True)]
    labels = [f"{row['group']}: {row['work'].replace(', fp32', '')}" for row in rows]
    bars = axes.barh(labels, ratios, color=["tab:blue" if x >= 1 else "tab:red" for x in ratios])
    texts = [f"{x:.2f}x {name}" for x, (name, _) in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, texts, padding=4, size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.margins(x=0.35, y=0.02)
    axes.invert_yaxis()
    axes.set(xlabel="the fastest peer's time over ours, in fp32")
    figure.suptitle(hardware, size=10)
    return figure


def lengths(rows: list[dict]) -> Figure:
    figure = Figure(figsize=(6, 3.5), dpi=90, layout="constrained")
    axes = figure.subplots()
    sizes = [[int(n) for n in row["work"].split(",")[0].split(" x ")] for row in rows]
    labels = {"ours": "Transformer, ours", "eager": "Transformer, eager", "LSTM": "LSTM"}
    for name, label in labels.items():
        rates = [b * n / row["ms"][name] * 1e3 for (b, n), row in zip(sizes, rows, strict=True)]
        axes.plot([n for _, n in sizes], rates, marker="o", label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks([n for _, n in sizes], [str(n) for _, n in sizes])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="length, with the batch's tokens fixed", ylabel="tokens per second", ylim=0)
    axes.legend(frameon=False)
    return figure
