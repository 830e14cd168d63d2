from torch import Tensor, dtype

class LinearExplanation:
    plan: str
    reason: str
    workspace_bytes: int

def try_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: dtype | None,
    batch_invariant: bool,
    plan: str | None,
    out: Tensor | None,
    /,
) -> Tensor | None: ...
def plan_names(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: dtype | None,
    batch_invariant: bool,
    plan: str | None,
    /,
) -> list[str]: ...
def explain(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out_dtype: dtype | None,
    batch_invariant: bool,
    plan: str | None,
    /,
) -> LinearExplanation: ...
