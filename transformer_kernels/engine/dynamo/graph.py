"""What Dynamo has noted of a graph's nodes: their names, fake values, sizes and places."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from ...backends import compiler_private
from ..capture.names import CASTS, LAYOUTS, RENAMED
from ..functions import words
from ..runtime.operands import writes

_VALUE = "example_value"
_IS_STALE, _MEMORY = "transformer_kernels.is_stale", "transformer_kernels.memory"
_OF_TORCH = words("_operator math builtins torch torch.functional torch.nn.functional")
# These write to an operand, though their names do not say so.
_WRITE_UNSEEN = re.compile("batch_norm|instance_norm|embedding|obs_fake_quant")
_SPELL_A_SCALE = words("sqrt truediv mul")  # of NumPy's functions, as in `1 / np.sqrt(dim)`
_RESHAPING = LAYOUTS | words("resize resize_as set as_strided setattr")
_MAY_BE_IDLE = CASTS | {"contiguous", "dropout"}  # and then return the tensor that they are given
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_NOT_A_MODELS = tuple(f"{x}/" for x in (Path(torch.__file__).parent, Path(__file__).parents[2]))


def spelling_of(node: fx.Node) -> str:
    """The name of a method or of a plain function of torch's, and "" for any other node."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if (name := compiler_private.numpy_function_of(node.target)) in _SPELL_A_SCALE:
        return name
    module = getattr(node.target, "__module__", None) or ""
    is_plain = module in _OF_TORCH or module.startswith("torch._C")
    name = getattr(node.target, "__name__", "") if node.op == "call_function" and is_plain else ""
    is_operator = module == "_operator" and name != "getitem"
    return f"__{name.strip('_')}__" if is_operator else name


def name_of(node: fx.Node) -> str:
    """As the recorder's rules know the call. An op in place has the name of its twin."""
    name = spelling_of(node).strip("_")
    return RENAMED.get(name, name)


def is_in_place(node: fx.Node) -> bool:
    spelling = spelling_of(node)
    # Modules such as `nn.Dropout` give their `inplace` by position, and last.
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: len(node.args)] if code else ()
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    given = {name: x for name, x in given.items() if x is not None}
    return len(spelling) > 1 and writes(spelling, given)


def has_effects(node: fx.Node) -> bool:
    """Whether it may write to a tensor or change a mode, so that no work may be moved across it."""
    if node.op in ("placeholder", "get_attr"):
        return False
    spelling = spelling_of(node)
    has_no_result = node.meta.get(_VALUE) is None
    writes_unseen = _WRITE_UNSEEN.search(spelling) is not None
    return not spelling or has_no_result or writes_unseen or is_in_place(node)


def value_of(x: Any) -> Any:
    """With Dynamo's fake value in the place of each node."""
    return fx.node.map_arg(x, lambda node: node.meta.get(_VALUE))


def set_value(node: fx.Node, value: Any, like: fx.Node) -> fx.Node:
    """Of a new node, which takes its place in the source from `like`."""
    node.meta.update({key: x for key, x in like.meta.items() if "stack" in key})
    if value is like.meta.get(_VALUE) and _MEMORY in like.meta:
        node.meta[_MEMORY] = like.meta[_MEMORY]
    node.meta[_VALUE] = value
    return node


def tensor_of(x: Any) -> Tensor | None:
    """The fake value of a node that gives an ordinary tensor, whose sizes depend on no value."""
    value: Any = value_of(x) if isinstance(x, fx.Node) else None
    if not compiler_private.is_plain_fake(value) or value.layout != torch.strided:
        return None
    return None if _IS_STALE in x.meta or None in hints_of(value.shape) else value


def forget_reshaped(graph: fx.Graph) -> None:
    """After a call such as `unsqueeze_`, a fake value no longer shows what earlier nodes gave."""
    edits = (x for x in graph.nodes if name_of(x) in _RESHAPING and has_effects(x) and x.args)
    if reshaped := {id(value_of(x.args[0])) for x in edits}:
        for node in graph.nodes:
            node.meta.update({_IS_STALE: True} if id(value_of(node)) in reshaped else {})


def sizes_of(sizes: Any) -> tuple[Any, ...]:
    """Numbers and expressions, which can be compared with no guard on the compiled code."""
    return tuple(map(compiler_private.expression_of, sizes))


def hints_of(sizes: Any) -> tuple[Any, ...]:
    """What they are in the call that is being compiled."""
    return tuple(map(compiler_private.hint_of, sizes))


def layout_of(x: Tensor) -> tuple[Any, ...]:
    shape = sizes_of(x.shape)
    strides = [y for size, y in zip(shape, sizes_of(x.stride()), strict=True) if size != 1]
    return shape, strides, x.dtype, x.device


def memory_of(node: fx.Node) -> set[int]:
    """The storages of the tensors that it gives."""
    if _MEMORY in node.meta:
        return node.meta[_MEMORY]
    value = value_of(node)
    found = value if isinstance(value, (tuple, list)) else [value]
    return {compiler_private.storage_id(x) for x in found if compiler_private.is_plain_fake(x)}


def dropout_rate(node: fx.Node) -> Any:
    """Of a call of any kind of dropout. It is 0 outside training, and may be a node."""
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0


def note_idle_dropouts(graph: fx.Graph) -> None:
    """One that drops nothing returns its input itself, where its fake value is a copy."""
    shared: dict[int, set[int]] = {}
    for node in graph.nodes:
        own = memory_of(node)
        if "dropout" in name_of(node) and node.all_input_nodes:
            is_active = isinstance(rate := dropout_rate(node), (int, float)) and rate > 0
            shared |= {} if is_active else dict.fromkeys(own, memory_of(node.all_input_nodes[0]))
        if own & shared.keys():
            node.meta[_MEMORY] = {y for x in own for y in shared.get(x, [x])}


def is_seen_elsewhere(node: fx.Node) -> bool:
    """Whether that very tensor is returned, or is handed to a call with effects."""
    same = (x for x in node.users if memory_of(x) == memory_of(node) and name_of(x) in _MAY_BE_IDLE)
    return any(map(has_effects, node.users)) or any(map(is_seen_elsewhere, same))


def call_of(node: fx.Node) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda x, *args, **kwargs: getattr(x, str(node.target))(*args, **kwargs)
    assert callable(node.target)
    return node.target


def run_on_fakes(node: fx.Node, autocasts: tuple[Any, ...] = ()) -> Any:
    """`autocasts` has the arguments of each block that the graph has entered at that node."""
    args, kwargs = value_of((node.args, node.kwargs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(compiler_private.on_fakes((args, kwargs)))
        for device, dtype, is_on, *_ in autocasts:
            stack.enter_context(torch.autocast(device, dtype, is_on, cache_enabled=False))
        return call_of(node)(*args, **kwargs)


def with_autocasts(graph: fx.Graph, outer: tuple[Any, ...]) -> Iterator[tuple[fx.Node, Any]]:
    """Each node that the graph has now, and the blocks of autocast that it is in."""
    for node in list(graph.nodes):
        if node.target is compiler_private.enter_autocast:
            outer = (*outer, node.args)
        elif node.target is compiler_private.exit_autocast:
            outer = outer[:-1]
        yield node, outer


def place_of(node: fx.Node) -> str:
    """The file and line of the call in the model's code, or else of that in torch's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_NOT_A_MODELS)]
    return ":".join((own or frames)[-1]) if frames else ""


def class_of(node: fx.Node) -> str:
    """Of the innermost module around the call that is not torch's, or else of the outermost."""
    classes = [cls for _, cls in node.meta.get("nn_module_stack", {}).values()]
    own = [cls for cls in classes if not getattr(cls, "__module__", "").startswith("torch.")]
    return getattr(own[-1] if own else classes[0], "__name__", "") if classes else ""
