"""What a run of `check` found, as text for a bug report and as JSON."""

import collections
import io
import json
import math
import re
import shlex
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from .accuracy import Grade
from .cases import DTYPES, Case
from .scenarios import Scenario

AnyCase = Case | Scenario

_FAULTS_SHOWN = 5  # in full
_NAMES_SHOWN = 3  # of the other cases with the same fault


@dataclass
class Report:
    device: str
    facts: dict[str, str]
    cases: list[AnyCase]
    grades: dict[str, Grade] = field(default_factory=dict)  # by name, of the cases reached
    seconds: float = 0.0

    @property
    def failed(self) -> list[AnyCase]:
        return [x for x in self.cases if x.name in self.grades and self.grades[x.name].fault]

    @property
    def unreached(self) -> list[AnyCase]:
        return [x for x in self.cases if x.name not in self.grades]

    @property
    def ok(self) -> bool:
        return bool(self.grades) and not self.failed

    def command_for(self, case: AnyCase) -> str:
        pattern = re.escape(case.name).replace("\\ ", " ").replace("\\-", "-")
        return (
            f"transformer-kernels check --device {self.device} --only {shlex.quote(f'^{pattern}$')}"
        )

    def save(self, path: Path) -> None:
        """In one step, so that a run which is killed leaves its last report whole."""
        cases = []
        for case in self.cases:
            row: dict[str, object] = {"name": case.name, "ops": case.ops, "outcome": "not reached"}
            if (grade := self.grades.get(case.name)) is not None:
                row["outcome"] = "failed" if grade.fault else "passed"
                if math.isfinite(grade.share_of_limit):
                    row["share_of_limit"] = round(grade.share_of_limit, 3)
                if grade.fault:
                    row |= {"fault": grade.fault, "command": self.command_for(case)}
            cases.append(row)
        summary = {"ok": self.ok, "complete": not self.unreached, "seconds": round(self.seconds)}
        document = {**summary, "device": self.device, "facts": self.facts, "cases": cases}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)

    def _table(self) -> str:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table

        dtypes = [x for x in DTYPES if any(case.dtype == x for case in self.cases)]
        titles = [*(f"{x} passed" for x in dtypes), "failed", "not reached", "error / limit"]
        columns = [Column(title, justify="right") for title in titles]
        table = Table("kernel", *columns, box=box.MARKDOWN)
        for kernel in dict.fromkeys(case.kernel for case in self.cases):
            own = [case for case in self.cases if case.kernel == kernel]
            grades = [self.grades[case.name] for case in own if case.name in self.grades]
            passed = [x for x in own if x.name in self.grades and not self.grades[x.name].fault]
            counts = [[sum(x.dtype == y for x in some) for some in (passed, own)] for y in dtypes]
            table.add_row(
                kernel,
                *(f"{good} of {total}" if total else "" for good, total in counts),
                str(len(grades) - len(passed)),
                str(len(own) - len(grades)),
                f"{max(x.share_of_limit for x in grades):.2f}" if grades else "",
            )
        text = io.StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(table)
        return text.getvalue().strip()

    def _faults(self) -> list[str]:
        by_fault: dict[str, list[AnyCase]] = collections.defaultdict(list)
        for case in self.failed:
            by_fault[str(self.grades[case.name].fault)].append(case)
        parts = []
        for fault, (first, *others) in list(by_fault.items())[:_FAULTS_SHOWN]:
            lines = [fault, f"To repeat it: {self.command_for(first)}"]
            lines += [f"The same in: {case.name}" for case in others[:_NAMES_SHOWN]]
            if len(others) > _NAMES_SHOWN:
                lines.append(f"and in {len(others) - _NAMES_SHOWN} more")
            parts.append(f"FAILED {first.name}\n" + textwrap.indent("\n".join(lines), "    "))
        rest = [
            f"FAILED {case.name}: {fault.splitlines()[0]}"
            for fault, cases in list(by_fault.items())[_FAULTS_SHOWN:]
            for case in cases
        ]
        return [*parts, "\n".join(rest)] if rest else parts

    def _summary(self) -> str:
        failed, total = len(self.failed), len(self.cases)
        text = f"{len(self.grades) - failed} of {total} cases passed on {self.device}"
        text += f", and {failed} FAILED," * bool(failed) + f" in {self.seconds:.0f} s."
        if self.unreached:
            text += (
                f"\n{len(self.unreached)} were not reached, so nothing is known of them. "
                f'The commonest is "{self.unreached[0].name}".\nAllow more --seconds.'
            )
            text += " Triton keeps what it has compiled." * (self.device != "cpu")
        return text

    def __str__(self) -> str:
        facts = "\n".join(f"{name:21}{fact}" for name, fact in self.facts.items())
        return "\n\n".join([facts, self._table(), *self._faults(), self._summary()])
