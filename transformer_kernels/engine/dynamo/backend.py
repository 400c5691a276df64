"""`torch.compile(model, backend="transformer_kernels")`. torch finds it by its entry point."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ...backends import compiler_private
from ...functional import routing
from . import reports
from .fusion import fuse_graph


class _Backend:
    __name__ = reports.NAME

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """Puts our kernels into the graph, and hands it to Inductor with the mode and the options.

        With `options={"inductor": False}` the rest runs on torch's own ops.
        """
        options = dict(options or {})
        with_inductor = options.pop("inductor", True)
        if not isinstance(with_inductor, bool):
            raise ValueError(f'options["inductor"] must be True or False, not {with_inductor!r}')
        if options and not with_inductor:
            raise ValueError(f'with "inductor": False, nothing would read the options {[*options]}')
        inductor = compiler_private.inductor(mode, options) if with_inductor else None

        graph = reports.Graph(reports.Frame(*compiler_private.current_frame()), fuse_graph(module))
        if inductor is None:
            compiler_private.with_real_checkpoints(module)
            return graph.noting_runs(module.forward, inputs)
        # Each op's route is chosen as Inductor traces it, and would outlast a block of `backend`.
        chosen = routing.current_mode()
        compiler_private.guard_compiled_code(
            lambda: routing.current_mode() == chosen, f"tk.backend is {chosen!r}"
        )
        self.reset = inductor.reset  # which `torch.compiler.reset` calls, to free CUDA graphs
        with compiler_private.compiling():
            return graph.noting_runs(inductor(module, inputs), inputs)


backend = _Backend()
