"""A direct `torch.ops` call gives a result or an error: no crash, no hang and no stray access."""

import contextlib
import functools
import math
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

from transformer_kernels.backends import cuda, ops
from transformer_kernels.backends.arguments import ARGUMENTS
from transformer_kernels.backends.extension import check_ops

from ..support import mutations
from ..support.backends import BACKENDS, FAMILIES, widening_products
from ..support.child import in_child
from ..support.direct_calls import CONTIGUOUS, SPECS, WRITTEN, arguments, outputs, results

each_op = pytest.mark.parametrize("op", SPECS)
SMALL = {"b": 1, "h": 2, "g": 1}
NO_ROOM = "out of memory|can't allocate|too large|overflow"
MIXED_PRODUCT = "must have the same dtype"  # torch's, for a mix that only our CPU kernel takes


def test_every_op_has_a_call():
    names = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("transformer_k")}
    assert {n.split("::")[1] for n in names} == {*SPECS, "burn_cpu", "select_cpu_isa"}


@each_op
def test_the_named_arguments_are_the_schemas(op):
    assert ARGUMENTS[op]._fields == tuple(
        x.name for x in getattr(ops, op).default._schema.arguments
    )


def refusal(function, given):
    """The error's text, if there is one. Any error but those that we mean to give is a failure."""
    try:
        function(*given.values())
    except ValueError as error:
        assert any(name in str(error) for name in given), f"{error} names no argument"
        return str(error)
    except RuntimeError as error:
        if not re.search(f"{NO_ROOM}|Sparse|no tensor arguments|{MIXED_PRODUCT}", str(error)):
            raise
        return str(error)
    return None


def spoiled_calls(op, step):
    for name, label, given in mutations.of_one_argument(op):
        step(f"{name}: {label}")
        yield given
    for sizes, given in mutations.of_sizes(op):
        step(str(sizes))
        yield given


def is_sparse(given):
    return any(torch.is_tensor(x) and x.is_sparse for x in given.values())


@each_op
def test_the_bindings_and_the_gpus_checks_refuse_the_same_calls(op):
    def work(step):
        verdicts = set()
        for given in spoiled_calls(op, step):
            binding = refusal(getattr(ops, op), given)
            verdicts.add(binding is None)
            # The dispatcher stops sparse tensors, and only a CPU reads offsets and indices.
            if is_sparse(given) or re.search(
                "must (start|end|not dec)|has length|not fit|indices holds", binding or ""
            ):
                continue
            python = refusal(getattr(outputs, op), given)
            if not re.search(NO_ROOM, f"{binding}{python}"):
                assert (binding is None) == (python is None), f"{binding} but {python}"
        assert verdicts == {True, False}

    in_child(work)


@contextlib.contextmanager
def launching_nothing():
    def run(kernel, *args, grid, **keywords):
        assert 0 <= grid[0] < 2**31 and len(grid) == 1

    with (
        mock.patch.object(JITFunction, "run", run),
        mock.patch.object(cuda, "architecture", lambda index: 90),
        mock.patch.object(cuda, "multiprocessors", lambda index: 132),
        widening_products(),
    ):
        yield


@pytest.mark.parametrize("op", cuda.TRITON_OPS)
def test_triton_launchers_refuse_what_their_checks_do(op):
    def work(step):
        for given in spoiled_calls(op, step):
            if not is_sparse(given):
                launcher = refusal(functools.partial(cuda.launch_triton, op), given)
                checks = refusal(getattr(outputs, op), given)
                if not re.search(f"{NO_ROOM}|{MIXED_PRODUCT}", f"{launcher}{checks}"):
                    assert launcher == checks

    with launching_nothing():
        cuda.launch_triton(op, *arguments(op).values())  # imports, outside the child's limits
        in_child(work)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "op"),
    [
        (name, op)
        for name in ("sanitized", "cuda_fibers")
        for family in BACKENDS[name].families
        for op in FAMILIES[family]
    ],
)
def test_what_is_accepted_stays_in_bounds(name, op):
    def work(step):
        for given in spoiled_calls(op, step):
            refusal(getattr(ops, op), given)

    with BACKENDS[name].active():
        results(op, arguments(op))
        in_child(work, seconds=20)


@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in cuda.TRITON_OPS if op != "product_into"])
def test_triton_kernels_stay_in_bounds_at_odd_sizes_and_indices(op):
    """The interpreter is too slow for every call, and these decide the addresses."""

    def call(given, *values):
        indices = given.get("expert_indices", torch.zeros(0))
        try:
            getattr(ops, op)(*values)
        except Exception as error:  # an expert that is not there must fail a device assertion
            is_absent = indices.numel() and not 0 <= indices.min() <= indices.max() < len(
                given["w_in"]
            )
            if not (is_absent and "expert_indices must be" in str(error)):
                raise

    def work(step):
        for name, label, given in mutations.of_one_argument(op, **SMALL):
            if re.match("reversed|min at|max at", label) and name not in ("seed", "start"):
                step(f"{name}: {label}")
                call(given, *given.values())
        for sizes, given in mutations.of_sizes(op, **SMALL):
            step(str(sizes))
            refusal(functools.partial(call, given), given)

    with BACKENDS["triton_interpreter"].active():
        results(op, arguments(op, **SMALL))
        in_child(work, seconds=20)


are_close = functools.partial(torch.allclose, atol=1e-5)  # the layouts differ, and so may the sums


def lazily_negated(x):
    return torch.complex(x, -x).conj().imag


@each_op
@pytest.mark.parametrize("lazy", [lazily_negated, lambda x: torch._efficientzerotensor(x.shape)])
def test_a_lazy_tensor_stands_for_its_values(op, lazy):
    def work(step):
        good = arguments(op)
        # The dispatcher turns a lazy zero into one element, expanded.
        dense = () if lazy is lazily_negated else CONTIGUOUS.get(op, ())
        left_out = (*WRITTEN.get(op, ()), *dense)
        for name, x in good.items():
            if torch.is_tensor(x) and x.is_floating_point() and name not in left_out:
                step(name)
                plain = torch.empty_like(x).copy_(lazy(x))
                expected = results(op, good | {name: plain})
                assert all(map(are_close, results(op, good | {name: lazy(x)}), expected))

    in_child(work)


checkers = pytest.mark.parametrize("checker", [ops, outputs], ids=["C++", "Triton launcher"])
LENGTH, SIZE = 1 << 28, 1 << 30


@checkers
@pytest.mark.parametrize(
    ("ops_named", "sizes", "message"),
    [
        ("attention_", {"q": LENGTH}, f"query has {LENGTH} tokens"),
        ("attention_", {"k": LENGTH}, f"key has {LENGTH} tokens"),
        ("decode_attention", {"k": LENGTH}, f"cached_keys has {LENGTH} slots"),
        ("attention_", {"d": 257}, "query has head size 257"),
        ("decode_attention", {"d": 577}, "query has head size 577"),
        ("decode_attention", {"d": 513}, "cached_values has head size 513"),
        ("attention_", {"e": 257}, "value has head size 257"),
        ("^attention", {"b": SIZE // 4, "q": 1}, "query has shape .* limit"),
        ("packed", {"s": SIZE // 4 + 1}, "cu_seqlens_q has .* limit"),
        ("norm|linear|feed|moe|product|rows", {"t": SIZE}, "limit"),
        ("norm|(?<!quantised_)linear|feed_forward_forward|product", {"i": SIZE}, "limit"),
        ("quantised|widen", {"l": SIZE // 32}, "limit"),
        ("linear|feed|product|rows|widen", {"o": SIZE}, "limit"),
        ("feed|moe", {"u": SIZE}, "limit"),
        ("moe", {"j": SIZE // 8}, "expert_indices has .* limit"),
    ],
)
def test_a_size_past_a_limit_is_refused_by_name(checker, ops_named, sizes, message):
    def work(step):
        for op in filter(re.compile(ops_named).search, SPECS):
            step(op)
            with pytest.raises(ValueError, match=message):
                getattr(checker, op)(**arguments(op, **sizes))

    in_child(work)


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("attention_forward", {"b": 1, "q": LENGTH - 1, "k": LENGTH - 1}),
        ("linear_forward", {"b": 1, "t": SIZE - 1, "i": SIZE - 1, "o": SIZE - 1}),
    ],
)
def test_the_size_just_below_a_limit_is_taken(op, sizes):
    given = arguments(op, **sizes)
    getattr(check_ops, op)(**given)

    def work(step):
        with pytest.raises(torch.OutOfMemoryError, match=r"CPU out of memory\. .* an output"):
            getattr(ops, op)(**given)

    in_child(work)


@checkers
@pytest.mark.parametrize(
    ("op", "name"),
    [
        *[("product_into", name) for name in ("left", "right", "start")],
        *[("cross_entropy_rows", name) for name in ("target", "factors", "entropy_factors")],
    ],
)
def test_what_is_written_must_not_overlap_what_is_read(checker, op, name):
    given, memory = arguments(op, t=4), torch.zeros(256)
    (target,) = WRITTEN[op]
    written, read = given[target], given[name]
    given[target] = memory[100 : 100 + written.numel()].view_as(written)
    size = read.nbytes // 4

    def call_from(first):
        placed = memory[first : first + size].view(read.dtype).view_as(read)
        getattr(checker, op)(**given | {name: placed})

    for first, inwards in ((100 - size, 2), (100 + written.numel(), -2)):
        call_from(first)
        with pytest.raises(ValueError, match=f"{name} overlaps {target}"):
            call_from(first + inwards)


@pytest.mark.parametrize("op", WRITTEN)
def test_a_write_leaves_a_lazy_copy_alone(op):
    given, target = arguments(op), WRITTEN[op][0]
    before, copy = given[target].clone(), given[target]._lazy_clone()
    getattr(ops, op)(**given)
    assert torch.equal(copy, before) and not torch.equal(given[target], before)


@pytest.mark.parametrize("threads", [1, 3])
def test_scratch_that_does_not_fit_is_an_error_and_the_next_call_works(threads):
    logits, target = torch.empty(2, 1 << 28, dtype=torch.bfloat16), torch.tensor([0, 1])
    plain = (None, None, 0.0, 1.0, 0.0, False)

    def on_a_new_thread():  # which gets a pool of its own, even after a fork
        torch.set_num_threads(threads)
        with pytest.raises(torch.OutOfMemoryError, match=r"CPU out of memory\. .* scratch"):
            ops.cross_entropy_rows(logits, target, *plain)
        return ops.cross_entropy_rows(torch.zeros(2, 8), target, *plain)[0]

    def work(step):
        with ThreadPoolExecutor(1) as pool:
            losses = pool.submit(on_a_new_thread).result()
        assert losses.tolist() == pytest.approx([math.log(8)] * 2)

    in_child(work)


@pytest.mark.parametrize(
    ("op", "args", "name"),
    [
        ("select_cpu_isa", ("",), "isa"),
        ("burn_cpu", (False, -1), "steps"),
        ("burn_cpu", (False, 2**62), "steps"),
    ],
)
def test_the_ops_without_tensors(op, args, name):
    def work(step):
        with pytest.raises(ValueError, match=name):
            getattr(ops, op)(*args)

    in_child(work)
