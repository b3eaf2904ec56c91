"""The networks of offline learning."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from reflectrl.policies.mlp import LEAK, MlpForm


class Actor(nn.Module):
    """The MLP of `policies`, so that the result is a policy.json like any other."""

    def __init__(self, form: MlpForm) -> None:
        super().__init__()
        self.direct = nn.Linear(form.inputs, form.outputs)
        self.hidden = nn.Linear(form.inputs, form.hidden)
        self.output = nn.Linear(form.hidden, form.outputs, bias=False)
        self.discrete = form.action.kinds == ("discrete",)

    def forward(self, states: Tensor) -> Tensor:
        return self.direct(states) + self.output(functional.leaky_relu(self.hidden(states), LEAK))

    def errors(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """How far each output is from the logged action."""
        if self.discrete:
            return functional.cross_entropy(outputs, actions, reduction="none")
        # The policy clips. The gradient passes the clip, or a wrongly saturated output would stay so.
        clipped = outputs + (outputs.clamp(-1, 1) - outputs).detach()
        return (clipped - actions).square().mean(dim=1)


class Critics(nn.Module):
    """`count` networks of two hidden layers, computed together."""

    def __init__(self, count: int, inputs: int, hidden: int) -> None:
        super().__init__()
        shapes = [(inputs, hidden), (hidden, hidden), (hidden, 1)]
        self.weights = nn.ParameterList(torch.empty(count, i, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.biases = nn.ParameterList(torch.empty(count, 1, o).uniform_(-1, 1) / i**0.5 for i, o in shapes)
        self.count = count
        self.layers = list(zip(self.weights, self.biases, strict=True))  # a ParameterList is slow to walk

    def forward(self, *inputs: Tensor, frozen: bool = False) -> Tensor:
        x = torch.cat(inputs, dim=1).expand(self.count, -1, -1)
        for depth, layer in enumerate(self.layers):
            weight, bias = (each.detach() for each in layer) if frozen else layer
            x = torch.baddbmm(bias, x.relu_() if depth else x, weight)
        return x.squeeze(2)  # (count, batch)
