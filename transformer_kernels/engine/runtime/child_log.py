"""Lets a step of generation run a second time, while each child of its layers is called once."""

from collections import defaultdict, deque
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from .current import current


class Interrupted(Exception):
    """A traced step cannot go on. The message is the reason that `explain` gives."""


class Diverged(Interrupted):
    """This step is not as the traced one was. Another trace may serve the next ones."""


class ChildLog:
    """Notes the calls of children in one run. Those that `repeats` has noted are not made again.

    `keeps_inputs` is for two runs that are compared, of which the second may call no child.
    The children whose ids are in `library` have no effect that lasts, and may run twice.
    """

    def __init__(
        self, library: Container[int], repeats: "ChildLog | None" = None, keeps_inputs: bool = False
    ) -> None:
        self._library = library
        self.inputs: list[Tensor] = []
        self._repeats, self._keeps_inputs = repeats, keeps_inputs
        self._calls: dict[int, deque[tuple[list[Tensor], Any]]] = defaultdict(deque)  # by child
        self.lent: tuple[int, dict[int, tuple[Tensor, Tensor]]] = (0, {})  # see `trace._call_child`
        self.when_repeated: Callable[[], None] = lambda: None  # once every call has been

    def around(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _with_log(self, run, args, kwargs)

    def call(self, child: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(child) in self._library:
            return child(*args, **kwargs)
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        self.inputs += [x.clone() for x in given if self._keeps_inputs]
        if self._repeats is not None and (earlier := self._repeats._calls[id(child)]):
            edited, result = earlier.popleft()
            for x, values in zip(given, edited, strict=True):  # it may have written to them
                x.copy_(values)
            if not any(self._repeats._calls.values()):
                self.when_repeated()
            return result
        if self._repeats is not None and self._keeps_inputs:
            raise Interrupted("the model's own step did not call the same children")
        result = _with_log(None, child, args, kwargs)
        self._calls[id(child)].append((given, result))
        return result


def _with_log(log: ChildLog | None, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    before, current.child_log = current.child_log, log
    try:
        return run(*args, **kwargs)
    finally:
        current.child_log = before
