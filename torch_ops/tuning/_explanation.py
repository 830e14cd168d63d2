"""What the `explain` functions return."""

from torch_ops._ops import LinearExplanation


class Explanation(str):
    """A sentence, with its parts as attributes."""

    __module__ = "torch_ops.tuning"  # Users' pickles name it there.

    plan: str
    reason: str
    workspace_bytes: int

    @staticmethod
    def of(facts: LinearExplanation) -> "Explanation":
        result = Explanation(f"{facts.plan}: {facts.reason}")
        result.plan, result.reason = facts.plan, facts.reason
        result.workspace_bytes = facts.workspace_bytes
        return result
