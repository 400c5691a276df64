"""A progress bar that shows only on a terminal, and leaves nothing behind."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[str], None]  # is told what begins now


@contextlib.contextmanager
def bar(steps: int) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    # A thread that redrew it would take turns with the work that is being timed.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=steps, completed=-1)
        yield lambda begins: progress.update(task, advance=1, description=begins, refresh=True)
