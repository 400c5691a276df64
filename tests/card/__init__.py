"""A simulated card: two "cuda" devices for a CPU-only torch, in the host's memory.

The device type, dispatch keys, autocast and autograd's threads are CUDA's own. The card refuses
mixed devices, fills new memory with NaN, counts memory, and captures and replays graphs. It cannot
show a race or a kernel's speed. It changes torch for good, so it always has a process to itself.

Tests
    Plain `pytest` sends each test in this folder to such a process, and reports it as any other.
    So it does with a test elsewhere that is marked `card`. The file is also imported without the
    card, so it must not touch "cuda" on import. The mark chooses the card:

        @pytest.mark.card(sm=86, kernels="interpreter")

    Each different card costs a new process, so mark all but the default `slow` where you can.

Scripts
        python -m tests.card [--sm 86] [--kernels launcher] script.py ARGS
        python -m tests.card -m pytest tests/card/test_card.py --pdb

Kernels
    "cpu"           Our ops run on their CPU kernels. This is the default.
    "interpreter"   Our Triton kernels run in the interpreter, a hundred times slower.
    "launcher"      Triton compiles and launches for real, on a driver that runs nothing. The CPU
                    kernels then give the values, except inside `kernels.launches_only()`.

Instruments
    `journal.recording()` lists ops, Triton's launches, syncs and replays, and
    `journal.host_seconds()` is a clock that stops while the card works.
"""

from dataclasses import dataclass

KERNELS = ("cpu", "interpreter", "launcher")


@dataclass(frozen=True, order=True)
class Card:
    sm: int = 90
    kernels: str = "cpu"


running: Card | None = None  # in this process
