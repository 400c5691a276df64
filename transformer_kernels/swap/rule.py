"""What every swap rule is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from ..nn import children

Method = Callable[..., Any]
Leaf = tuple[str | None, Callable[[Any], Any]]  # a child's path, and its reader in `children`
Parts = dict[str | None, Any]  # what the readers gave, by path


class Unfit(Exception):
    """A rule does not apply. The message is the reason that `explain` gives."""


@dataclass(frozen=True)
class Rule:
    """A faster way to run one method. Rules hold no tensors and no modules, only paths to them.

    A pickled model names each of its rules' module, class and fields, so those must stay.
    """

    label: ClassVar[str]  # empty for a rule that only assists another
    drops_logits: ClassVar[bool] = False

    @property
    def method(self) -> str:
        return "forward"

    @property
    def zeroes_padding(self) -> bool:
        return False

    def run(self, module: Any, stock: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`stock(module, ...)` is the method that this one stands in for."""
        raise NotImplementedError

    def adapt(self, stock: Method) -> Method:
        """What `run` gets in place of the class's own method. It is called once for each class."""
        return stock

    def leaves(self) -> Iterable[Leaf]:
        """The children that `run` reads in place of calling them. None is one that is absent."""
        return ()

    def read(self, module: Any) -> Parts | str:
        """The leaves' weights and settings, or the path of a child that is not plain."""
        parts: Parts = {None: None}
        for path, read in self.leaves():
            if path is not None:
                parts[path] = read(children.find(module, path))
                if parts[path] is None:
                    return path
        return parts

    def obstacle(self, module: Any) -> str | None:
        """Why `run` would now call `stock`, whatever its input."""
        path = self.read(module)
        if not isinstance(path, str):
            return None
        return f"{path or 'it'} {children.why_not_plain(children.find(module, path))}"

    def covers(self) -> tuple[str, ...]:
        """The paths of the modules whose work this rule does."""
        return tuple(path for path, _ in self.leaves() if path)
