"""How a module is swapped: its class becomes a generated subclass, and nothing else changes."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..backends import torch_private
from ..engine.capture import planner
from ..engine.libraries import is_trusted_module, why_untrusted, written_in
from ..engine.plain import own_class
from ..engine.redirect import is_observed, patched_function, without_redirect
from ..engine.runtime.current import current
from ..engine.runtime.entry import ALONE, run_redirected, trace_layer
from ..engine.runtime.graphs import automatic
from ..engine.runtime.graphs import calls as graphs
from ..engine.state import OWN_FORWARDS, STATE, STOCK, Options, State, options_of, state_of
from ..engine.structure import is_pretrained
from ..functional import routing
from ..nn import drop_in
from ..nn.drop_in import DROP_INS
from . import sentences

Method = Callable[..., Any]

_GENERATED: set[type] = set()
_TORCH_LAYERS = (
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
)


def is_accelerated(module: nn.Module) -> bool:
    return not _GENERATED.isdisjoint(type(module).__mro__)


def torch_layer_of(cls: type) -> type | None:
    """Also for a subclass that keeps torch's `forward`."""
    return next((x for x in _TORCH_LAYERS if issubclass(cls, x) and cls.forward is x.forward), None)


def why_not_subclassable(module: nn.Module) -> str | None:
    if parametrize.is_parametrized(module):
        return "it is parametrized, and torch must find that class again"
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return "its code is generated"
    for cls in unswapped_class(type(module)).__mro__:
        if is_trusted_module(cls.__module__) or cls.__module__ in sys.stdlib_module_names:
            continue
        if "__init_subclass__" in vars(cls):
            return "its class registers its subclasses"
        if any(map(_passes_own_type_to_super, filter(inspect.isfunction, vars(cls).values()))):
            return "it calls super() with its own type, which a subclass would send in a circle"
    return None


def _passes_own_type_to_super(method: Any) -> bool:
    """As `super(type(self), self)` does. A class that is named, or none at all, is safe."""
    if "super" not in method.__code__.co_names:
        return False
    loads = [x for x in dis.get_instructions(method) if x.opname.startswith(("LOAD", "CALL"))]
    own = set(method.__code__.co_varnames[:1])
    for first, second, third in zip(loads, loads[1:], loads[2:], strict=False):
        is_computed = second.argval == "type" or "LOAD_FAST" in second.opname
        if (
            first.argval == "super"
            and is_computed
            and own & {*torch_private.tree_leaves((second.argval, third.argval))}
        ):
            return True
    return False


def _run_torch_layer(module: nn.Module, stock: Method, args: Any, kwargs: Any) -> Any:
    """torch.nn's own layers run the `forward` of their drop-in."""
    cls = next(x for x in _TORCH_LAYERS if isinstance(module, x))
    patched = written_in(stock) != cls.__module__
    if patched or (not torch.compiler.is_compiling() and (is_observed() or patched_function())):
        return stock(module, *args, **kwargs)
    if cls is nn.TransformerEncoder:  # its last norm has no plan
        return run_redirected(module, DROP_INS[cls].forward, args, kwargs)
    return without_redirect(lambda: DROP_INS[cls].forward(module, *args, **kwargs))


def _run_block(module: nn.Module, stock: Method, args: Any, kwargs: Any) -> Any:
    return (current.call or ALONE).run(module, planner.read, stock, args, kwargs)


def _trace_block(module: nn.Module, stock: Method, args: Any, kwargs: Any) -> Any:
    if routing.is_exporting():
        return run_redirected(module, stock, args, kwargs)
    return trace_layer(module, planner.read, stock, args, kwargs)


def _run_users_code(module: nn.Module, stock: Method, args: Any, kwargs: Any) -> Any:
    return (current.call or ALONE).run_own_code(module, stock, args, kwargs)


def has_users_forward(cls: type) -> bool:
    """A library's class may be patched for a while, but a user's own never gets a plan."""
    owner = next(x for x in own_class(cls).__mro__ if "forward" in vars(x))
    return not is_trusted_module(owner.__module__) and bool(why_untrusted(vars(owner)["forward"]))


def _members_for(base: Any) -> tuple[Method, Method, dict[str, Method]]:
    """What runs a call of `forward`, what Dynamo traces for one, and other methods to override."""
    if is_pretrained(base):
        from ..huggingface import models

        run, members = models.runner_for(base)
        return run, run, members
    if torch_layer_of(base):
        return _run_torch_layer, _run_torch_layer, {}
    if has_users_forward(base):
        return (
            sentences.around_forward(base, _run_users_code),
            run_redirected,
            sentences.members_for(base),
        )
    return _run_block, _trace_block, sentences.members_for(base)


def _padder_for(model: nn.Module) -> Any:
    if not is_pretrained(model):
        return None
    from ..huggingface.graph_padding import Padder

    return Padder(model)


def rebuild(base: type, options: dict[str, Any]) -> Any:
    """Pickles of accelerated modules call this function by name."""
    module = object.__new__(generated_class(base))
    vars(module)[STATE] = State(id(module), Options(**options))
    return module


@functools.cache
def generated_class(base: Any) -> Any:
    run, trace, members = _members_for(base)

    @functools.wraps(base.forward)  # Trainer and generate read the signature
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return trace(self, base.forward, args, kwargs)
        state = self.__dict__.get(STATE)
        if state is None and not is_accelerated(self):  # a wrapper has kept this since `restore`
            return base.forward(self, *args, **kwargs)
        option = state and state.options and state.options.cuda_graphs
        if option is True or (option and torch.cuda.is_initialized()):
            normally = lambda *a, **k: run(self, base.forward, a, k)  # noqa: E731
            replaying = graphs.run if option is True else automatic.run
            return replaying(self, normally, args, kwargs, _padder_for)
        return run(self, base.forward, args, kwargs)

    @functools.wraps(base.train)
    def train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = base.train(self, *args, **kwargs)
        if self.training and options_of(self).cuda_graphs == "auto":
            automatic.release(self)
        return result

    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        state = {name: x for name, x in self.__getstate__().items() if name != STATE}
        return rebuild, (base, options_of(self)._asdict()), state

    def convert(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The next call would drop the graphs too, but `model.cpu()` must free the GPU at once."""
        state_of(self).graphs = state_of(self).decoding = None
        return getattr(base, torch_private.CONVERTS_TENSORS)(self, *args, **kwargs)

    members |= {
        "forward": forward,
        "train": train,
        "__reduce_ex__": __reduce_ex__,
        "__prepare_scriptable__": drop_in.__prepare_scriptable__,
        torch_private.CONVERTS_TENSORS: convert,
    }
    # Other libraries look classes up by name, module and `str`, so these stay the base's.
    names = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
    }
    cls = type(base)(base.__name__, (base,), members | names)
    _GENERATED.add(cls)
    STOCK[cls], OWN_FORWARDS[cls] = base, vars(cls)["forward"]
    return cls


def unswapped_class(cls: Any) -> Any:
    """FSDP and parametrizations derive classes at run time, so ours may sit among the bases."""
    if cls in _GENERATED:
        return STOCK[cls]
    if _GENERATED.isdisjoint(cls.__mro__):
        return cls
    own = dict(vars(cls))
    if inspect.unwrap(own.get("forward", print)) is inspect.unwrap(cls.__bases__[-1].forward):
        del own["forward"]  # transformers' wrapper of ours, which it will make anew
    return type(cls)(cls.__name__, tuple(map(unswapped_class, cls.__bases__)), own)
