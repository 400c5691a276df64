"""What `tk.explain` says of a model's latest call."""

import transformer_kernels as tk
from transformer_kernels.engine.structure import layers_of

PLAN, LOOP, FUSED_LOSS, SKIPS = "has a plan", "decoding loop", "fused loss", "skips padding"
WHOLE_PLANS, ATTENTION = "whole plans", "attention"


class Explained:
    def __init__(self, model):
        self._entries, self._layers = tk.explain(model).entries, layers_of(model)

    def _has_whole_plans(self):
        """Whether each layer that ran has a plan, and none of those calls a child."""
        layers = [x for x in self._entries if x.path in self._layers]
        ran = [x for x in layers if "has not been called yet" not in x.left]
        return bool(ran) and all(
            any(text.startswith(PLAN) for text in x.swapped)
            and not any(text.startswith("its plan calls") for text in x.left)
            for x in ran
        )

    def features(self):
        """Those that some module has, and `WHOLE_PLANS`."""
        texts = [text for entry in self._entries for text in entry.swapped]
        found = {x for x in (PLAN, LOOP, FUSED_LOSS, SKIPS) if any(y.startswith(x) for y in texts)}
        found |= {ATTENTION}.intersection(texts)  # as the compile backend names it
        return found | ({WHOLE_PLANS} if self._has_whole_plans() else set())

    def failed_self_checks(self):
        """The engine checks its plans and its decoding loop, and falls back if they are wrong.

        The results are then right, but only because that one input showed the fault.
        """
        return [
            f"{entry.kind} fell back: {text}"
            for entry in self._entries
            for text in entry.left
            if "gave another result" in text or text.startswith("the code from here on")
        ]
