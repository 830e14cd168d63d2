"""Puts the operators of `as_op` into the keys of Inductor's and AOTAutograd's caches.

Those know an operator by its name alone, though a graph depends on which arguments it writes.
"""

from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx import GraphModule

from torch_ops.jit._operator import describe_operators


class OperatorsKey(CustomGraphModulePass):
    def __call__(self, gm: GraphModule) -> None:
        """Never runs. The pass is registered for a made-up device, only to get its uuid hashed."""

    def uuid(self) -> str:
        return describe_operators()


custom_backend_passes["torch_ops.jit"] = OperatorsKey()
