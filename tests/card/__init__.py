"""A simulated card: two "cuda" devices for a CPU-only torch, in the host's memory.

The device type, dispatch keys, autocast and autograd's threads are CUDA's own. The card refuses
mixed devices, fills new memory with NaN, counts memory, and captures and replays graphs. It cannot
show a race or a kernel's speed. It changes torch for good, so it always has a process to itself.

Tests
    Plain `pytest` sends each test in this folder to such a process, and reports it as any other.
    So it does with a test elsewhere that is marked `card`. The file is also imported without the
    card, so it must not touch "cuda" on import. The mark chooses the card:

        @pytest.mark.card(sm=86, kernels="interpreter")

    Each different card costs a new process, so mark all but the default `slow` where you can. A
    test marked `gpu` takes the machine's own GPU if there is one, and else the card. Each test of
    the swap or of `tk.nn` that takes `device` has a case on the card too: see tests/conftest.py.

Scripts
        python -m tests.card [--sm 86] [--kernels launcher] script.py ARGS
        python -m tests.card -m pytest tests/card/test_card.py --pdb

    A process that those start has the card only if it is given `Card.environment()`.

Kernels
    "cpu"           Our ops run on their CPU kernels. This is the default.
    "interpreter"   Our Triton kernels run in the interpreter, a hundred times slower.
    "launcher"      Triton compiles and launches for real, on a driver that runs nothing. The CPU
                    kernels then give the values, except inside `kernels.launches_only()`.

Instruments
    `journal.recording()` lists ops, Triton's launches, syncs and replays, and
    `journal.host_seconds()` is a clock that stops while the card works.
"""

import os
from dataclasses import dataclass
from pathlib import Path

KERNELS = ("cpu", "interpreter", "launcher")
VARIABLE = "TK_SIMULATED_CARD"


@dataclass(frozen=True, order=True)
class Card:
    sm: int = 90
    kernels: str = "cpu"

    def environment(self) -> dict[str, str]:
        """Every Python that starts with these variables has this card."""
        folder = Path(__file__).parent
        paths = [folder / "startup", folder.parents[1], os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
            VARIABLE: f"{self.sm} {self.kernels}",
        }


running: Card | None = None  # in this process
