"""What `tk.explain` says of a model's latest call."""

import transformer_kernels as tk

PLAN, LOOP, FUSED_LOSS = "has a plan", "decoding loop", "fused loss"


class Explained:
    def __init__(self, model):
        self._entries = tk.explain(model).entries

    def features(self):
        """Those of the three that some module has."""
        texts = [text for entry in self._entries for text in entry.swapped]
        return {x for x in (PLAN, LOOP, FUSED_LOSS) if any(text.startswith(x) for text in texts)}

    def failed_self_checks(self):
        """The engine checks its plans and its decoding loop, and falls back if they are wrong.

        The results are then right, but only because that one input showed the fault.
        """
        return [
            f"{entry.kind} fell back: {text}"
            for entry in self._entries
            for text in entry.left
            if "gave another result" in text
        ]
