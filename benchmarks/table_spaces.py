"""Plug-in spaces for NAS-Bench-101 and NAS-Bench-Macro. Their costs are read from the tables."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from nasmith.config import Config
from nasmith.models.graph import Graph, Node
from nasmith.schemas.cost import Cost
from nasmith.schemas.data import Problem
from nasmith.space import Chooser, Decision, Encoding, Space

OUTPUT, MAX_EDGES = 6, 9
VERTEX_OPS = {
    "conv3x3": Node("conv", (), 3),
    "conv1x1": Node("conv", (), 1),
    "maxpool3x3": Node("max_pool", (), 3),
}


class Row(NamedTuple):
    accuracy: float
    cost: Cost


class Bench101Space(Space[Config]):
    """NAS-Bench-101's cells: up to seven vertices and nine edges, sampled from the output backward."""

    def __init__(self, rows: Iterable[Mapping[str, str]]) -> None:
        super().__init__(Config(), Problem())
        self.rows = {
            (row["edges"], row["ops"]): Row(float(row["test_acc"]), Cost(int(row["params"]))) for row in rows
        }
        self._get_cached_row = lru_cache(100_000)(self._find_row)

    def sample(self, choose: Chooser) -> Encoding:
        encoding, remaining_edges, active = {}, MAX_EDGES - 1, {0, OUTPUT}
        # One edge is reserved for each active vertex's first input, so that every choice stays feasible.
        for j in range(OUTPUT, 0, -1):
            if j not in active:
                continue
            if j != OUTPUT:
                encoding[f"op_{j}"] = choose(Decision(f"op_{j}", tuple(VERTEX_OPS), j))
            has_input = False
            for i in reversed(range(j)):
                edge_cost = has_input + (i not in active)
                options = (
                    (False,) if edge_cost > remaining_edges else (False, True) if has_input or i else (True,)
                )
                encoding[f"edge_{i}{j}"] = has_edge = choose(Decision(f"edge_{i}{j}", options, j))
                if has_edge:
                    remaining_edges, has_input = remaining_edges - edge_cost, True
                    active.add(i)
        return encoding

    def graph(self, encoding: Encoding) -> Graph:
        nodes, node_indices = [Node("input")], {0: 0}

        def add_node(node: Node) -> int:
            nodes.append(node)
            return len(nodes) - 1

        def add_merge_node(node: Node) -> int:
            return node.inputs[0] if len(node.inputs) == 1 else add_node(node)

        *inner, (_, _, last) = self._get_vertices(encoding)
        for vertex, op, inputs in inner:
            total = add_merge_node(Node("add", tuple(node_indices[i] for i in inputs)))
            node_indices[vertex] = add_node(VERTEX_OPS[op]._replace(inputs=(total,)))
        branches = tuple(node_indices[i] for i in last if i)
        terms = (
            *([add_merge_node(Node("concat", branches))] if branches else []),
            *([0] if 0 in last else []),
        )
        output = add_merge_node(Node("add", terms))
        return Graph(tuple(nodes), (output,))

    def cost(self, encoding: Encoding) -> Cost:
        return self.get_row(encoding).cost

    def get_row(self, encoding: Encoding) -> Row:
        return self._get_cached_row(self._get_vertices(encoding))

    @staticmethod
    def encode_row(edges: str, ops: str) -> Encoding:
        """Return the encoding of the table row with `edges` and `ops`."""
        inner = [] if ops == "none" else ops.split()
        vertex_ids = [*range(len(inner) + 1), OUTPUT]
        present = {f"edge_{vertex_ids[int(edge[0])]}{vertex_ids[int(edge[2])]}" for edge in edges.split()}
        names = (f"edge_{i}{j}" for j in vertex_ids for i in range(j))
        return {name: name in present for name in names} | {f"op_{j}": op for j, op in enumerate(inner, 1)}

    @staticmethod
    def _get_vertices(encoding: Encoding) -> tuple[tuple[int, str, tuple[int, ...]], ...]:
        return tuple(
            (j, encoding.get(f"op_{j}", ""), tuple([i for i in range(j) if encoding[f"edge_{i}{j}"]]))
            for j in range(1, OUTPUT + 1)
            if f"edge_0{j}" in encoding
        )

    def _find_row(self, vertices: tuple[tuple[int, str, tuple[int, ...]], ...]) -> Row:
        """Try each topological order of `vertices`, because the table lists a graph under only one."""
        ops = {vertex: op for vertex, op, _ in vertices}
        inputs = {vertex: set(sources) for vertex, _, sources in vertices}

        def generate_orders(prefix: list[int]) -> Iterator[list[int]]:
            if prefix[-1] == OUTPUT:
                yield prefix
            for vertex, sources in inputs.items():
                if vertex not in prefix and sources.issubset(prefix):
                    yield from generate_orders([*prefix, vertex])

        for order in generate_orders([0]):
            edges = sorted(f"{order.index(i)}>{order.index(j)}" for j in inputs for i in inputs[j])
            if row := self.rows.get((" ".join(edges), " ".join(ops[j] for j in order[1:-1]) or "none")):
                return row
        raise KeyError(f"the table has no row for {vertices}")


class MacroSpace(Space[Config]):
    """NAS-Bench-Macro: one of three blocks in each of eight layers."""

    BLOCKS = ("identity", "mb3_k3", "mb6_k5")
    STAGES = ((0, 1), (2, 3, 4), (5, 6, 7))

    def __init__(self, rows: Iterable[Mapping[str, str]]) -> None:
        super().__init__(Config(), Problem())
        self.rows = {
            tuple(self.BLOCKS[int(row[f"layer{i}"])] for i in range(8)): Row(
                float(row["test_acc"]), Cost(int(row["params"]), int(row["flops"]))
            )
            for row in rows
        }

    def sample(self, choose: Chooser) -> Encoding:
        return {f"layer{i}": choose(Decision(f"layer{i}", self.BLOCKS)) for i in range(8)}

    def key(self, encoding: Encoding) -> str:
        """A stage's first layer changes the shape. After it, an identity's position is irrelevant."""
        stages = ([encoding[f"layer{i}"] for i in stage] for stage in self.STAGES)
        return repr([[first, *(block for block in rest if block != "identity")] for first, *rest in stages])

    def cost(self, encoding: Encoding) -> Cost:
        return self.get_row(encoding).cost

    def get_row(self, encoding: Encoding) -> Row:
        return self.rows[tuple(encoding[f"layer{i}"] for i in range(8))]
