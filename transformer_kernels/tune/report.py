"""What a run prints: a line for each case, a bar on a terminal, and a table of the changes."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress
from rich.table import Column, Table

from .outcome import Outcome


class Report:
    def __init__(self, cases: int, verbose: bool) -> None:
        self.outcomes: list[Outcome] = []
        self._cases, self._verbose = cases, verbose
        self._console = Console(markup=False, highlight=False)
        # A thread that redrew the bar would take a core from the work that is being timed.
        self.bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self.bar.add_task("", total=cases)

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        verdict = "FAILED" if outcome.failed else "changed" if outcome.gain else "kept"
        self.say(f"{verdict:8}{outcome.name}: {outcome.summary}")
        for note in outcome.notes if self._verbose else ():
            self.say(f"{'':10}{note}")
        self.bar.update(self._task, advance=1, refresh=True)

    def finish(self, path: Path) -> None:
        changed = [x for x in self.outcomes if x.gain]
        if changed:
            gain = Column("gain, at best", justify="right")
            table = Table("case", "now", gain, box=box.MARKDOWN)
            for outcome in changed:
                table.add_row(outcome.name, outcome.summary, f"{outcome.gain:.2f}x")
            self._console.print(table)
        failed = sum(x.failed for x in self.outcomes)
        tuned, left = len(self.outcomes) - failed, self._cases - len(self.outcomes)
        self.say(f"Tuned {tuned} of {self._cases} cases: {len(changed)} changed, {failed} failed.")
        if left:
            self.say(f"{left} were not reached. Another run starts with those that the file lacks.")
        self.say(f"Stored in {path}" if tuned else "Nothing was stored.")
