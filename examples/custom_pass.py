"""Add a rewrite of your own, and put all the rewrites before a backend of your own."""

import torch
import torch.nn.functional as F

import fxweld


@torch.library.custom_op("example::squared_relu", mutates_args=())
def squared_relu(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(min=0).square()  # your kernel goes here


squared_relu.register_fake(torch.empty_like)


@fxweld.register_pass("squared_relu")
def fuse_squared_relu(node):
    """relu(x).square()  ->  squared_relu(x)"""
    if node.target != "square" or node.args[0].target is not torch.relu:
        return None
    if node.meta["example_value"].requires_grad:
        raise fxweld.DeclinedError("it needs gradients")
    return node.graph.call_function(torch.ops.example.squared_relu.default, node.args[0].args)


def mlp(x, up, down):
    return F.linear(torch.relu(F.linear(x, up)).square(), down)


def my_backend(graph_module, example_inputs):
    print([str(node.target) for node in graph_module.graph.nodes if node.op == "call_function"])
    return graph_module.forward


args = torch.randn(4, 64), torch.randn(96, 64) / 8, torch.randn(64, 96) / 8
backend = fxweld.Backend(inner=my_backend)
torch.testing.assert_close(torch.compile(mlp, backend=backend)(*args), mlp(*args))
print(backend.reports[0])
print(fxweld.explain(mlp, args[0].requires_grad_(), *args[1:]))
