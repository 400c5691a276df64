"""Writes a page of docs/results, with its plots, for each file of benchmarks/results."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from . import targets

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "docs/results"
HEADLINE = "amd-epyc-family-26-2-threads-avx512-bf16"  # the hardware that the README shows

TITLES = {
    "inference": "Models: inference",
    "training": "Models: forward and backward",
    "fine_tuning": "Fine-tuning: forward, backward and AdamW's step",
    "generation": "Greedy generation",
    "quantised": "Quantised weights",
    "recent": "Mixtures of experts, and other recent architectures",
    "own_code": "Models with code of a user's own",
    "backend": "Our backend of torch.compile",
    "attention": "Attention (batch x heads x length x head size)",
    "decode": "Decode attention (batch x heads x queries x head size)",
    "few_rows": "Products of few rows (rows x features x units)",
    "norm": "Norms (tokens x width)",
    "rotary": "Rotary embedding (batch x heads x length x head size)",
    "feed_forward": "Feed-forward (tokens x width x hidden)",
    "experts": "Experts (tokens x width x hidden)",
    "loss": "Output projection and loss (tokens x width x vocabulary)",
    "scaling": "Ten times the work, forward and backward",
    "lstm": "A Transformer beside an LSTM of equal size, training (batch x length)",
    "interfaces": "Each feature through each interface (batch x length x width)",
    "host": "Host time: 24 layers of width 16, on 8 tokens",
    "families": "Every family, two layers",
}
NOTES = {
    "quantised": "llama.cpp's formats round differently from torchao's and bitsandbytes'. It also "
    "quantises the tied head, which we read in bf16, and rounds each product's input to 8 bits.\n\n"
}


def save(stored: dict, path: Path) -> None:
    """A row to a line, with four digits to a figure."""
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = ",\n  ".join(map(json.dumps, rounded.pop("rows")))
    path.write_text(f'{json.dumps(rounded)[:-1]}, "rows": [\n  {rows}\n]}}\n')


def _ms(value: float | str) -> str:
    return (
        value
        if isinstance(value, str)
        else f"{value:.0f}"
        if value >= 100
        else f"{value:#.3g}".rstrip(".")
    )


def _rate(row: dict) -> str:
    value, unit = row["rate"]
    if unit in ("FLOP", "B"):
        return f"{value / 1e12:.3g} T{unit}/s" if value >= 1e12 else f"{value / 1e9:.3g} G{unit}/s"
    return f"{value:,.0f} {unit}/s"


def _fastest(row: dict) -> str:
    name, ms = min(targets.times(row).items(), key=lambda peer: peer[1])
    ratio = f"{ms / row['ms']['ours']:.2f}x"
    return f"{f'**{ratio}**' if float(ratio[:-1]) < 1 else ratio} {name}"


def _megabytes(key: str) -> Callable[[dict], str]:
    return lambda row: " / ".join(f"{row[key][k]:.0f}" for k in ("ours", "eager") if k in row[key])


def _others(row: dict) -> str:
    return "; ".join(f"{name} {_ms(ms)}" for name, ms in row["ms"].items() if name != "ours")


# Each column, whether a row has it, and its text.
_COLUMNS: dict[str, tuple[Callable[[dict], object], Callable[[dict], str]]] = {
    "Ours, ms": (bool, lambda row: _ms(row["ms"]["ours"])),
    "Over eager": (
        lambda row: targets.times(row, "eager$"),
        lambda row: f"{targets.over('eager$')(row):.2f}x",
    ),
    "Over the fastest peer": (lambda row: targets.times(row, "(?!eager$)"), _fastest),
    "Rate": (lambda row: "rate" in row, _rate),
    "Of peak": (lambda row: "share_of_peak" in row, lambda row: f"{row['share_of_peak']:.0%}"),
    "Peak MB, ours / eager": (lambda row: "peak_mb" in row, _megabytes("peak_mb")),
    "Saved MB, ours / eager": (lambda row: "saved_mb" in row, _megabytes("saved_mb")),
    "Weights, MB": (
        lambda row: "weights_mb" in row,
        lambda row: "; ".join(f"{name} {size:.0f}" for name, size in row["weights_mb"].items()),
    ),
    "Left to torch": (lambda row: "vendor" in row, lambda row: ", ".join(row["vendor"])),
    "The others, ms": (_others, _others),
}


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])


def _group_table(rows: list[dict]) -> str:
    shown = {title: column for title, column in _COLUMNS.items() if any(map(column[0], rows))}
    lines = [
        [r["work"], *(text(r) if has(r) else "" for has, text in shown.values())] for r in rows
    ]
    return _table(["Work", *shown], lines)


def _target_table(stored: dict) -> str:
    lines = []
    for target in targets.GPU if "(sm_" in stored["hardware"] else targets.CPU:
        rows = [x for x in stored["rows"] if x["group"] == target.group]
        # A target for a whole group is shown by its worst row.
        for row in sorted(rows, key=target.measure)[:1] if target.rows is None else rows:
            if re.match(target.rows or "", row["work"]):
                value = round(target.measure(row), 2)
                least, found = (
                    f"{x:.0%}" if target.is_share else f"{x:.2f}x" for x in (target.least, value)
                )
                found = (
                    "not measured"
                    if value != value
                    else found
                    if value >= target.least
                    else f"**{found}, missed**"
                )
                lines.append(
                    [
                        f"{row['group'].replace('_', ' ')}: {row['work']}",
                        target.against,
                        least,
                        found,
                    ]
                )
    return _table(["Work", "Against", "Target", "Measured"], lines)


def groups(stored: dict) -> dict[str, list[dict]]:
    found = {group: [row for row in stored["rows"] if row["group"] == group] for group in TITLES}
    return {group: rows for group, rows in found.items() if rows}


def page(stored: dict, name: str | None = None) -> str:
    """With the file's `name`, it shows the plots too."""
    installed = [f"{k} {v}" for k, v in stored["versions"].items() if v != "not installed"]
    parts = [
        f"# {stored['hardware']}\n",
        f"{', '.join(installed)}.\n",
        "Ratios are a peer's time over ours, and those that we lose are bold. See the "
        "[method](../benchmarks.md#method).\n",
        *([f"![Our speed over eager and over the fastest peer]({name}.png)\n"] if name else []),
        f"## Targets\n\n{_target_table(stored)}",
    ]
    for group, rows in groups(stored).items():
        parts.append(f"## {TITLES[group]}\n\n{NOTES.get(group, '')}{_group_table(rows)}")
        if name and group == "lstm":
            parts.append(f"![Tokens per second as length grows]({name}-lstm.png)\n")
    return "\n".join(parts)


def main() -> None:
    from . import plots

    PAGES.mkdir(exist_ok=True)
    for path in RESULTS.glob("*.json"):
        stored = json.loads(path.read_text())
        (PAGES / f"{path.stem}.md").write_text(page(stored, path.stem))
        by_group = groups(stored)
        plots.ratios(stored["hardware"], by_group).savefig(PAGES / f"{path.stem}.png")
        if path.stem == HEADLINE:
            plots.headline(stored["hardware"], by_group).savefig(PAGES / "headline.png")
        if "lstm" in by_group:
            plots.lengths(by_group["lstm"]).savefig(PAGES / f"{path.stem}-lstm.png")


if __name__ == "__main__":
    main()
