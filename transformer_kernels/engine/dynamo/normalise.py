"""Respells a graph in ways that change no value, so that the rules meet fewer spellings."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ...backends.compiler_private import expression_of
from ..capture.names import CASTS, ELEMENTWISE, LAYOUTS
from ..functions import words
from . import expansions
from .graph import (
    forget_reshaped,
    has_effects,
    is_in_place,
    layout_of,
    memory_of,
    name_of,
    note_idle_dropouts,
    run_on_fakes,
    set_value,
    spelling_of,
    tensor_of,
    value_of,
    with_autocasts,
)

_HAVE_A_TWIN = words(
    "add sub mul div masked_fill relu silu tanh sigmoid sqrt rsqrt pow neg dropout"
)
_PURE = LAYOUTS | CASTS | ELEMENTWISE | words("size shape mean item matmul")


def _share_sizes(graph: fx.Graph) -> None:
    """A size is taken from the first node that has it. Asking the scores would keep them alive."""
    known: dict[Any, fx.Node] = {}

    def shared(size: Any) -> Any:
        size = expression_of(size)
        return size if isinstance(size, int) else known.get(size)

    for node in graph.nodes:
        if isinstance(value := value_of(node), torch.SymInt) and shared(value) is None:
            known[expression_of(value)] = node
        elif isinstance(value, (torch.SymInt, torch.Size)) and node.op != "placeholder":
            parts = tuple(map(shared, value if isinstance(value, torch.Size) else [value]))
            for user in () if None in parts else list(node.users):
                if user.op != "output":
                    new = parts if isinstance(value, torch.Size) else parts[0]
                    _replace_argument(user, node, new)


def _share_factors(graph: fx.Graph) -> None:
    """A rotation may cut the same part out of its table, or of its input, for each product."""
    known: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        is_factor = name_of(node) == "getitem" and all(name_of(x) == "mul" for x in node.users)
        if has_effects(node):
            known.clear()
        elif is_factor and len(node.all_input_nodes) == 1 and tensor_of(node) is not None:
            first = known.setdefault((node.args[0], repr(node.args[1])), node)
            if first is not node and not any(map(has_effects, node.users)):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _replace_argument(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args, user.kwargs = fx.node.map_arg(
        (user.args, user.kwargs), lambda x: new if x is old else x
    )


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_pure = name_of(node) in _PURE and not has_effects(node)
        if is_pure and not node.users and "unbacked_bindings" not in node.meta:
            graph.erase_node(node)


def _add_twin(node: fx.Node) -> fx.Node:
    """The same call, with a new tensor for its result."""
    name, graph = name_of(node), node.graph
    if spelling_of(node).endswith("_"):
        return graph.call_method(name, node.args, node.kwargs)
    kwargs = {key: x for key, x in node.kwargs.items() if key != "inplace"}
    args = node.args if "inplace" in node.kwargs else node.args[:-1]
    return graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]


def _out_of_place(graph: fx.Graph, outer: tuple[Any, ...]) -> None:
    """Of each edit whose tensor was made since the last node with effects, and has no live view."""
    sharing: dict[int, list[fx.Node]] = defaultdict(list)  # by storage
    seen: set[int] = set()
    fresh: set[int] = set()
    for node, autocasts in with_autocasts(graph, outer):
        target: Any = node.args[0] if node.args else None
        edits = name_of(node) in _HAVE_A_TWIN and is_in_place(node) and "out" not in node.kwargs
        edits = edits and (hasattr(Tensor, name_of(node)) or not spelling_of(node).endswith("_"))
        if edits and (before := tensor_of(target)) is not None and memory_of(target) <= fresh:
            (memory,) = memory_of(target)
            alive = [x for x in sharing[memory] if any(user > node for user in x.users)]
            # Dynamo names a tensor by any of the nodes that have returned that very object.
            if all(value_of(x) is before for x in alive):
                with graph.inserting_before(node):
                    twin = _add_twin(node)
                after = run_on_fakes(twin, autocasts)
                if layout_of(after) == layout_of(before):
                    set_value(twin, before, like=node)
                    for x in (*alive, node):
                        x.replace_all_uses_with(twin, node.__lt__)
                    graph.erase_node(node)
                    sharing[memory] = [twin]
                    continue
                graph.erase_node(twin)
        if has_effects(node):
            fresh.clear()
        elif node.op not in ("placeholder", "get_attr"):
            fresh |= memory_of(node) - seen
        seen |= memory_of(node)
        for memory in memory_of(node):
            sharing[memory].append(node)


def _inline(node: fx.Node, function: Callable[..., Any], autocasts: tuple[Any, ...]) -> None:
    """Replaces the node by the calls that the function makes of its arguments, if it makes any."""
    graph, start = node.graph, node.prev
    as_proxy: Any = functools.partial(fx.Proxy, tracer=fx.proxy.GraphAppendingTracer(graph))
    with graph.inserting_before(node):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), as_proxy)
        if (result := function(node, *args, **kwargs)) is None:
            return
    while (start := start.next) is not node:
        set_value(start, run_on_fakes(start, autocasts), like=node)
    for old in [node] if isinstance(value_of(node), Tensor) else list(node.users):
        old.replace_all_uses_with(result.node)
        graph.erase_node(old)
    if not isinstance(value_of(node), Tensor):
        graph.erase_node(node)


def normalise(graph: fx.Graph, autocasts: tuple[Any, ...]) -> None:
    forget_reshaped(graph)
    note_idle_dropouts(graph)
    _share_sizes(graph)
    _drop_unused(graph)
    for node, entered in with_autocasts(graph, autocasts):
        tensors = (x for x in node.all_input_nodes if isinstance(value_of(x), Tensor))
        if node.target in expansions.FUNCTIONS and all(tensor_of(x) is not None for x in tensors):
            _inline(node, expansions.FUNCTIONS[node.target], entered)
    _drop_unused(graph)
    _out_of_place(graph, autocasts)
    _share_factors(graph)
