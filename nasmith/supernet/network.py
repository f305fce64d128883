"""The network that contains every block, with the heads of several tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


class Supernet(nn.Module):
    """Merges `networks`, one unpruned network per task. All share the first one's backbone and blocks."""

    def __init__(self, networks: Mapping[str, Any]) -> None:
        super().__init__()
        first = next(iter(networks.values()))
        self.backbone, self.stages = first.backbone, first.top.neck.stages
        self.tops = nn.ModuleDict({task: network.top for task, network in networks.items()})
        for network in networks.values():
            network.top.neck.stages = nn.Identity()

    def forward(self, images: Tensor, mask: Any, tasks: Sequence[str]) -> list[Any]:
        features = self.stages(self.backbone(images), mask)
        return [self.tops[task](features) for task in tasks]

    def copy_weights(self, task: str, network: nn.Module) -> None:
        """Load the supernet's weights for `task` into `network`, which has a subset of the blocks."""
        modules = {"backbone.": self.backbone, "top.neck.stages.": self.stages, "top.": self.tops[task]}
        weights = {k: v for prefix, m in modules.items() for k, v in m.state_dict(prefix=prefix).items()}
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
