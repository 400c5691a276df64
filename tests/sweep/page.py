"""The docs' table of what each architecture gets. `python -m tests.sweep.page` writes it.

Each case of the sweep stores its row as it runs, so run the whole sweep first.
"""

import functools
import json
import re
import sys
from typing import NamedTuple

import transformers

from ..support.servers import ROOT

PAGE = ROOT / "docs/supported.md"
ROWS = ROOT / "build/sweep" / transformers.__version__
NOT_APPLICABLE, NO, SOME, IN_INFERENCE, YES = LEVELS = ("", "no", "some", "in inference", "yes")
_TITLES = ("Architecture", "Input", "Whole plans", "Decoding loop", "Fused loss", "Skips padding")
_TEXT = """# What each architecture gets

[The sweep](building.md#the-sweep) writes this page, and fails if an architecture gets less. It ran
transformers {version} on a CPU, with a small model of each default config.

| Total | Architectures |
|---|---|
| A whole plan in every layer, in inference | {plans} |
| Generating models that take [our loop](generation.md) | {loop} |
| Language models that get [the fused loss](swapping.md#fused_loss) | {loss} |

- An architecture is a config's `model_type`. A row with settings is not in the totals.
- Of its heads, the one that runs most of its code counts: for a multimodal model, that with images.
- The input is what the sweep gave it. A multimodal model that got only text ran no other tower.
- With whole plans, each layer that ran had [a plan](models.md) that calls no child. "some" means
  that a layer or a part of one had a plan. The rest runs its own code, with redirected calls.
- It skips padding if some call did so [by default](swapping.md#skip_padding). `skip_padding=True`
  reaches more.

An empty cell does not apply. An architecture that is not listed has no small stock model to compare
with, and `accelerate` treats it like any other.

"""


class Support(NamedTuple):
    inputs: str
    plans: str
    loop: str
    loss: str
    padding: str

    def shortfalls(self, promised):
        """A sentence for each cell that is less than the promised one."""
        cells = zip(_TITLES[2:], self[1:], promised[1:], strict=True)
        found = [
            f'{title}: "{ours}", and {PAGE.name} says "{theirs}"'
            for title, ours, theirs in cells
            if theirs != NO and LEVELS.index(ours) < LEVELS.index(theirs)
        ]
        lost = set(promised.inputs.split(", ")) - {"", *self.inputs.split(", ")}
        return found + [f"Input: it got no {kind}" for kind in lost]


def name_of(architecture, settings):
    return ", ".join([architecture, *(f"{key}={value}" for key, value in settings.items())])


def _file(name):
    return ROWS / (re.sub(r"\W+", "-", name) + ".json")


def forget(name):
    _file(name).unlink(missing_ok=True)


def store(name, support):
    """`support` is None for a case that has no stock model."""
    ROWS.mkdir(parents=True, exist_ok=True)
    _file(name).write_text(json.dumps(support))


def render(rows, version):
    defaults = [support for name, support in rows.items() if "=" not in name]

    def total(column):
        cells = [cell for x in defaults if (cell := getattr(x, column)) != NOT_APPLICABLE]
        return f"{sum(x in (IN_INFERENCE, YES) for x in cells)} of {len(cells)}"

    totals = {column: total(column) for column in ("plans", "loop", "loss")}
    lines = [_TITLES, ["---"] * len(_TITLES), *((name, *rows[name]) for name in sorted(rows))]
    return _TEXT.format(version=version, **totals) + "".join(
        f"| {' | '.join(x)} |\n" for x in lines
    )


def parse(text):
    """The version of transformers, and the rows by name."""
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    rows = [cells for cells in lines if len(cells) == len(_TITLES)][2:]
    return re.search(r"^transformers (\S+)", text, re.M)[1], {x[0]: Support(*x[1:]) for x in rows}


@functools.cache
def published():
    return parse(PAGE.read_text())


def main():
    from .test_architectures import CASES

    names = [name_of(*case) for case in CASES]
    stored = {x: json.loads(_file(x).read_text()) for x in names if _file(x).exists()}
    rows = {name: Support(*row) for name, row in stored.items() if row}
    PAGE.write_text(render(rows, transformers.__version__))
    if missing := [name for name in names if name not in stored]:
        sys.exit(f"{PAGE.name} lacks {len(missing)} cases that have not passed: {missing[:20]}")


if __name__ == "__main__":
    main()
