"""The base class of spaces that can be searched in one supernet."""

import math
from abc import abstractmethod
from itertools import product

import numpy as np
from numpy.typing import NDArray

from nasmith.errors import LimitError
from nasmith.pyramid.model_spec import PyramidModelSpec
from nasmith.pyramid.neck_specs import MaskedNeckSpec
from nasmith.pyramid.space import NeckConfigT, NeckSpace
from nasmith.schemas.cost import LatencyModel, Limits, add_latency_estimate
from nasmith.space import ArchitectureDescription, Encoding


class MaskSpace(NeckSpace[NeckConfigT]):
    """A space whose encodings are masks: nested lists of zeros and ones, of `mask_shape` (stages, paths)."""

    supports_supernet = True
    mask_shape: tuple[int, int]

    @abstractmethod
    def get_neck_spec(self, encoding: Encoding) -> MaskedNeckSpec: ...

    def describe_architecture(self, encoding: Encoding) -> ArchitectureDescription:
        neck, description = self.get_neck_spec(encoding), super().describe_architecture(encoding)
        return description._replace(diagram="mask", first_level=neck.first_path, mask=neck.mask)

    def get_unpruned_spec(self, mask: NDArray[np.int64]) -> PyramidModelSpec:
        """Return the model with every block of `mask`, including those that no head depends on."""
        rows = mask.tolist()
        return self.get_model_spec(rows)._replace(neck=self.get_neck_spec(rows)._replace(mask=rows))

    def compute_block_macs(self) -> list[int]:
        """Return the multiply-adds of each block, in row-major order."""
        one_hot_masks = np.eye(math.prod(self.mask_shape), dtype=int).reshape(-1, *self.mask_shape)
        masks = np.zeros(self.mask_shape, int), *one_hot_masks
        base_macs, *total_macs = (self.get_unpruned_spec(mask).compute_cost().macs or 0 for mask in masks)
        return [macs - base_macs for macs in total_macs]

    def select_mask(
        self, probabilities: NDArray[np.float64], limits: Limits, latency_model: LatencyModel | None
    ) -> Encoding:
        """Return the most probable mask, without as many of its least probable blocks as `limits` require.

        A latency limit is tightened by the error of `latency_model`. Raises `LimitError` if no mask fits.
        """
        if limits.latency_ms and latency_model:
            latency_ms = limits.latency_ms / (1 + 2 * latency_model.error)
            limits = limits.model_copy(update={"latency_ms": latency_ms})
        mask = (probabilities > 0.5).astype(int)
        indices = sorted(product(*map(range, self.mask_shape)), key=probabilities.__getitem__)
        while violations := limits.describe_violations(
            add_latency_estimate(self.cost(mask.tolist()), latency_model)
        ):
            if not indices:
                raise LimitError(f"no architecture fits the limits; with every block skipped, {violations}")
            mask[indices.pop(0)] = 0
        return [list(row) for row in self.get_neck_spec(mask.tolist()).mask]
