"""The optimizers that a recipe can name."""

from collections import defaultdict
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from nasmith.schemas.resolved import ResolvedRecipe

MOMENTUM = 0.7
NEWTON_SCHULZ_STEPS = 4
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Muon(Optimizer):
    """Orthogonalized momentum (Jordan et al., 2024), for convolutions that precede a normalization layer.

    torch's implementation takes only matrices, one at a time, and always uses bfloat16. This one batches the
    matrix products of weights with equal shapes, which are most of the cost for small networks. Because the
    normalization cancels their scale, the weights are renormalized and not decayed, and `lr` is relative.
    """

    def __init__(self, filters: list[nn.Parameter], lr: float, dtype: torch.dtype) -> None:
        filters_by_shape = defaultdict(list)
        for weight in filters:
            filters_by_shape[weight.shape].append(weight)
        super().__init__([{"params": group} for group in filters_by_shape.values()], {"lr": lr})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = group["params"]
            # A supernet's skipped blocks have no gradient.
            if not (active := [i for i, weight in enumerate(parameters) if weight.grad is not None]):
                continue
            weights, state = [parameters[i] for i in active], self.state[parameters[0]]
            gradient = torch.stack([_to_matrix(weight.grad) for weight in weights])
            if not state:
                state["momentum"] = gradient.new_zeros(len(parameters), *gradient.shape[1:])
            if len(active) == len(parameters):  # updates in place, without the copies that indexing makes
                momentum = state["momentum"].lerp_(gradient, 1 - MOMENTUM)
            else:
                momentum = state["momentum"][active] = state["momentum"][active].lerp_(gradient, 1 - MOMENTUM)
            updates = _orthogonalize(gradient.lerp_(momentum, MOMENTUM).to(self._dtype))
            row_count, column_count = updates.shape[1:]
            matrices = torch.stack(list(map(_to_matrix, weights)))
            matrices *= row_count**0.5 / matrices.norm(dim=(1, 2), keepdim=True)
            matrices.add_(updates, alpha=-group["lr"] * max(1, row_count / column_count) ** 0.5)
            filters = matrices.unflatten(2, (*weights[0].shape[2:], -1)).permute(0, 1, 4, 2, 3)
            torch._foreach_copy_(weights, filters.unbind())


def _to_matrix(filters: Tensor) -> Tensor:
    return filters.permute(0, 2, 3, 1).flatten(1)  # no copy when the filters are channels-last


def _orthogonalize(matrices: Tensor) -> Tensor:
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def create_optimizers(network: nn.Module, recipe: ResolvedRecipe, dtype: torch.dtype) -> list[Optimizer]:
    """Return optimizers that together cover every trainable parameter of `network`.

    Biases and normalization parameters have no weight decay. `dtype` is that of Muon's matrix products.
    """
    # A module with frozen batch norms is pretrained, and Muon must not rescale its weights.
    frozen_modules = [module for module in network.modules() if getattr(module, "freeze_batch_norm", False)]
    pretrained = [p for module in frozen_modules for p in module.parameters()]
    assigned = set(pretrained)
    filters = [w for w in _find_muon_filters(network) if recipe.optimizer == "muon" and w not in assigned]
    assigned.update(filters)
    partitions = [([p for p in network.parameters() if p not in assigned], recipe.lr)]
    partitions += [(pretrained, recipe.lr * recipe.backbone_factor)] if pretrained else []
    groups = []
    for (parameters, lr), has_decay in product(partitions, (True, False)):
        selected = [p for p in parameters if p.requires_grad and (p.ndim > 1) == has_decay]
        groups.append({"params": selected, "lr": lr, "weight_decay": recipe.weight_decay * has_decay})
    if recipe.optimizer == "sgd":
        return [SGD(groups, recipe.lr, momentum=0.9, fused=True)]
    adamw = AdamW(groups, recipe.lr, fused=True)
    return [adamw, Muon(filters, recipe.lr * recipe.muon_factor, dtype)] if filters else [adamw]


def _find_muon_filters(network: nn.Module) -> list[nn.Parameter]:
    """Return the trainable weights of dense convolutions that are defined just before a normalization."""
    leaves = [module for module in network.modules() if next(module.children(), None) is None]
    modules = [a for a, b in pairwise(leaves) if isinstance(b, nn.BatchNorm2d | nn.GroupNorm)]
    weights: list[Any] = [m.weight for m in modules if isinstance(m, nn.Conv2d) and m.groups == 1]
    return [weight for weight in weights if weight.requires_grad]
