"""The computation graph that a block or a neck decodes to, and its canonical form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Op = Literal["input", "zero", "conv", "max_pool", "avg_pool", "add", "concat", "resize", "gate", "mul"]


# Stored architecture keys hash the repr of these two classes, so their names and fields must not change.
class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...] = ()
    """Indices of earlier nodes, in arbitrary order."""
    kernel: int = 0
    """The kernel size, or the pyramid level of a resize or of a neck's input."""


class Graph(NamedTuple):
    """Nodes in topological order, starting with the inputs. Every other node feeds an output."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def get_levels(self) -> list[int]:
        """Return the pyramid level of each node of a neck."""
        levels: list[int] = []
        for op, inputs, level in self.nodes:
            levels.append(level if op in ("input", "resize") else levels[inputs[0]])
        return levels

    def find_dependencies(self, indices: Iterable[int]) -> set[int]:
        """Return `indices` and the indices of all nodes that they depend on."""
        dependencies = set(indices)
        for index in reversed(range(len(self.nodes))):
            if index in dependencies:
                dependencies.update(self.nodes[index].inputs)
        return dependencies

    def prune(self) -> Graph:
        """Return the graph without the nodes that no output depends on. Input nodes always stay."""
        live = self.find_dependencies(self.outputs)
        retained = [index for index, node in enumerate(self.nodes) if index in live or node.op == "input"]
        new_indices = {old_index: index for index, old_index in enumerate(retained)}
        old_nodes = (self.nodes[index] for index in retained)
        nodes = (Node(op, tuple([new_indices[i] for i in inputs]), size) for op, inputs, size in old_nodes)
        return Graph(tuple(nodes), tuple(new_indices[i] for i in self.outputs))

    def canonicalize(self) -> Graph:
        """Return the graph with a node order that is the same for all isomorphic graphs.

        Color refinement distinguishes nodes by their inputs and consumers. Nodes that keep equal colors are
        symmetric, so one of them gets a new color and the refinement continues.
        """
        nodes = self.nodes
        consumers: list[list[int]] = [[] for _ in nodes]
        depths: list[int] = []
        for index, node in enumerate(nodes):
            depths.append(max((depths[i] + 1 for i in node.inputs), default=0))
            for i in node.inputs:
                consumers[i].append(index)
        positions = [tuple(p for p, j in enumerate(self.outputs) if j == i) for i in range(len(nodes))]
        colors = _compute_ranks((depths[i], op, size, positions[i]) for i, (op, _, size) in enumerate(nodes))

        def sort_colors(indices: Iterable[int]) -> tuple[int, ...]:
            return tuple(sorted(colors[i] for i in indices))

        while max(colors) + 1 < len(nodes):
            input_colors = (sort_colors(node.inputs) for node in nodes)
            refined = _compute_ranks(zip(colors, input_colors, map(sort_colors, consumers), strict=True))
            if refined == colors:
                first = colors.index(min(color for color in colors if colors.count(color) > 1))
                refined = _compute_ranks((color, i != first) for i, color in enumerate(colors))
            colors = refined
        ordered = (nodes[i] for i in sorted(range(len(nodes)), key=colors.__getitem__))
        new_nodes = tuple(Node(op, sort_colors(inputs), kernel) for op, inputs, kernel in ordered)
        return Graph(new_nodes, tuple(colors[i] for i in self.outputs))


def _compute_ranks(signatures: Iterable[tuple[object, ...]]) -> list[int]:
    """Return the dense rank of each of `signatures`."""
    signatures = list(signatures)
    ranks = {signature: rank for rank, signature in enumerate(sorted(set(signatures)))}
    return [ranks[signature] for signature in signatures]


class GraphBuilder:
    """Builds a graph, omitting no-op nodes and merging equal nodes that have no weights.

    Each method takes node indices and returns the index of its result. The first nodes are the inputs.
    """

    def __init__(self, levels: Sequence[int] = (0,)) -> None:
        """Create an input node for each of a neck's pyramid `levels`. A block has one input."""
        self._nodes = [Node("input", (), level) for level in levels]
        self._shared_indices: dict[Node, int] = {}

    def zero(self) -> int:
        return self._append_shared(Node("zero", (0,)))

    def conv(self, source: int, kernel: int) -> int:
        """Apply a ReLU, a convolution of size `kernel` and a batch norm to `source`."""
        return source if self._is_zero(source) else self._append(Node("conv", (source,), kernel))

    def pool(self, op: Literal["max_pool", "avg_pool"], source: int, kernel: int) -> int:
        is_identity = kernel == 1 or self._is_zero(source)
        return source if is_identity else self._append_shared(Node(op, (source,), kernel))

    def resize(self, source: int, level: int, to_level: int) -> int:
        """Resample `source` from the pyramid level `level` to `to_level`."""
        return source if level == to_level else self._append_shared(Node("resize", (source,), to_level))

    def gate(self, source: int, by: int) -> int:
        """Multiply each channel of `source` by the sigmoid of that channel's maximum in the node `by`."""
        return self._append_shared(Node("mul", (source, self._append_shared(Node("gate", (by,))))))

    def add(self, sources: Sequence[int]) -> int:
        terms = [i for i in sources if not self._is_zero(i)]
        if len(terms) < 2:
            return terms[0] if terms else self.zero()
        # Never merged, because an add of unequal widths has projections with weights.
        return self._append(Node("add", tuple(terms)))

    def concat(self, sources: Sequence[int]) -> int:
        nodes = self._nodes
        inputs = [j for i in sources for j in (nodes[i].inputs if nodes[i].op == "concat" else (i,))]
        if len(inputs) > 32:  # flattening nested concats can double the input count at every layer
            inputs = list(sources)
        return inputs[0] if len(inputs) == 1 else self._append_shared(Node("concat", tuple(sorted(inputs))))

    def finish(self, *outputs: int) -> Graph:
        """Return the graph with the nodes `outputs` as its outputs, and without unused nodes."""
        return Graph(tuple(self._nodes), outputs).prune()

    def _is_zero(self, index: int) -> bool:
        return self._nodes[index].op == "zero"

    def _append(self, node: Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _append_shared(self, node: Node) -> int:
        if node not in self._shared_indices:
            self._shared_indices[node] = self._append(node)
        return self._shared_indices[node]
