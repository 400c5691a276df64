"""What an accelerated module keeps between its calls, and which classes stand for stock ones."""

from typing import Any, Literal, NamedTuple

from torch import nn

from ..backends.torch_private import is_replica

STATE = "_transformer_kernels"  # the attribute that holds a module's `State`
STOCK: dict[type, type] = {}  # from `tk.nn`'s classes, and from those that `accelerate` generates
OWN_FORWARDS: dict[type, Any] = {}  # of those same classes, which shows when one has been patched

SkipPadding = bool | Literal["auto"]
FusedLoss = bool | Literal["always"]
CudaGraphs = bool | Literal["auto"]


class Options(NamedTuple):
    """What `accelerate` was asked for. Only the module that owns the graphs has that option."""

    skip_padding: SkipPadding = "auto"
    fused_loss: FusedLoss = False
    cuda_graphs: CudaGraphs = False


class Note(NamedTuple):
    """A decision, as `explain` prints it."""

    text: str
    is_swapped: bool  # or else it says what was left alone, and why


class State:
    """Lives in the module's `__dict__`. Copies and pickles take only the options along."""

    def __init__(self, owner: int, options: Any = None) -> None:
        self.owner, self.options = owner, options
        self.readings: Any = None  # a `GuardedCache` of a layer's plans, or of a model's
        self.plans: Any = None  # a layer's `LayerPlans`
        self.latest: Any = None  # what its latest call ran, or why not, which `explain` reports
        self.notes: dict[str, Note] = {}  # by topic: the other decisions of its latest calls
        self.graphs: Any = None
        self.decoding: Any = None
        self.of_replica: State | None = None  # whose plans serve the later replicas of its module

    def note(self, topic: str, refusal: str | None) -> None:
        """Stores that what `topic` names has run, or else the sentence that says why not."""
        self.notes[topic] = Note(refusal or topic, not refusal)

    def __deepcopy__(self, memo: Any) -> "State":
        return State(0, self.options)


def state_of(module: nn.Module) -> State:
    state = module.__dict__.get(STATE)
    # DataParallel's replicas, and shallow copies, start with the original's `__dict__`.
    if state is None or state.owner != id(module):
        original, state = state, State(id(module), state and state.options)
        module.__dict__[STATE] = state
        if original is not None and is_replica(module):
            if original.of_replica is None or original.of_replica.readings is None:
                original.of_replica = state
            state.readings, state.plans = original.of_replica.readings, original.of_replica.plans
    return state


def options_of(module: nn.Module) -> Options:
    state = module.__dict__.get(STATE)
    return Options() if state is None or state.options is None else state.options


def stock_type(module: object) -> type:
    return STOCK.get(type(module), type(module))
