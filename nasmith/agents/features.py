"""Converts an architecture of any space to a feature vector of its choices, graph and cost."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nasmith.agents import Context
from nasmith.agents.moves import Trace, collect_decisions, sample_reference_encodings
from nasmith.models.graph import Graph
from nasmith.schemas.cost import Cost
from nasmith.space import Choice, Encoding

Array = NDArray[np.float64]
SparseFeatures = dict[tuple[str, Hashable], float]
"""Feature values by family and name. A missing feature is zero."""

FAMILIES = ("choice", "choice_sum", "shape", "path", "cost")
REFERENCE_COUNT = 128
"""The number of random architectures that determine which features exist and how they are scaled."""
MAX_WIDTH = 32
"""The maximum number of one-hot columns for one decision."""
MAX_WIDTH_WITH_GRAPH = 160
"""In a space with a graph, more choice columns than this add little, and are projected to `MAX_WIDTH`."""
MAX_PATH_LENGTH = 3
MERGE_OPS = ("add", "concat", "mul")
STATISTIC_REDUCERS: tuple[Any, ...] = (max, min, max, min, max, sum)
"""How a node combines the statistics of its inputs. In order, these are the maximum and minimum depth, the
maximum and minimum number of convolutions, the radius of the receptive field, and the number of paths."""


def compute_graph_features(graph: Graph) -> SparseFeatures:
    """Return the log counts of `graph`: its operations, depths, and short paths from input to output."""
    counts: SparseFeatures = defaultdict(float)
    paths: list[dict[tuple[str, ...], float]] = []
    statistics: list[Sequence[int]] = []
    for op, inputs, kernel in graph.nodes:
        label = f"{op}{kernel}"
        if not inputs:
            paths.append({(label,) if kernel else (): 1})
            statistics.append((0, 0, 0, 0, 0, 1))
            continue
        counts["shape", label] += 1
        node_paths, node_statistics = paths[inputs[0]], statistics[inputs[0]]
        if len(inputs) > 1:
            counts["shape", "merged"] += len(inputs)
            node_paths = dict(node_paths)
            for i in inputs[1:]:
                for path, count in paths[i].items():
                    node_paths[path] = node_paths.get(path, 0) + count
            columns = zip(STATISTIC_REDUCERS, *[statistics[i] for i in inputs], strict=True)
            node_statistics = [reduce(values) for reduce, *values in columns]
        if op not in MERGE_OPS:
            node_paths = {(*path, label): n for path, n in node_paths.items() if len(path) < MAX_PATH_LENGTH}
            increments = (1, 1, 1, 1, kernel // 2, 0) if op == "conv" else (1, 1, 0, 0, 0, 0)
            node_statistics = [a + b for a, b in zip(node_statistics, increments, strict=True)]
        paths.append(node_paths)
        statistics.append(node_statistics)
    for output_index, output in enumerate(graph.outputs):
        counts |= {("shape", (output_index, i)): value for i, value in enumerate(statistics[output])}
        counts |= {("path", (output_index, path)): count for path, count in paths[output].items()}
    return {name: math.log1p(count) for name, count in counts.items()}


def embed_options(options: Sequence[Choice]) -> Array:
    """Return a row for each of `options`. Numbers lie in order on a curve; other options are equidistant."""
    indices = [i for i, o in enumerate(options) if isinstance(o, int | float) and not isinstance(o, bool)]
    return _compute_embedding(len(options), tuple(sorted(indices, key=lambda i: (options[i], i))))


@lru_cache(16)
def _compute_embedding(count: int, number_indices: tuple[int, ...]) -> Array:
    """Return a read-only table for `count` options, where `number_indices` lists the numbers by value."""
    if count <= MAX_WIDTH:
        rows = np.eye(count)
    else:
        rows = np.random.default_rng(0).normal(size=(count, MAX_WIDTH)) / math.sqrt(MAX_WIDTH)
    if len(indices := list(number_indices)) > 2:
        positions = np.linspace(0, np.pi, len(indices))
        harmonics = np.arange(1, min(len(indices), 6))
        curve = np.zeros((count, len(harmonics)))
        curve[indices] = np.cos(harmonics * positions[:, None]) / harmonics**1.5
        rows[indices] *= 0.2
        rows = np.hstack([curve, rows])
    rows.flags.writeable = False
    return rows


class _Embedding(NamedTuple):
    """One decision's options as rows of `table`, which are added to `columns` of a vector."""

    row_indices: Mapping[Choice, int]
    table: Array
    columns: slice


def _select_rows(embeddings: Mapping[str, _Embedding], trace: Trace) -> Iterator[tuple[slice, Array]]:
    """Yield the columns and the row of each choice in `trace` that `embeddings` covers."""
    for decision, choice in trace:
        if (embedding := embeddings.get(decision.name)) and choice in embedding.row_indices:
            yield embedding.columns, embedding.table[embedding.row_indices[choice]]


class FeatureExtractor:
    """Computes feature vectors. Columns form groups with one kernel weight, and groups form `FAMILIES`.

    Over random architectures, each column has mean 0 and each family has a total variance of 1.
    """

    def __init__(self, context: Context) -> None:
        self._space = space = context.space
        samples = sample_reference_encodings(space, REFERENCE_COUNT)
        self.has_graph = space.graph(samples[0][0]) is not None
        options = collect_decisions(space, REFERENCE_COUNT)
        groups: list[tuple[str, Hashable]] = [("choice", name) for name in self._embed_choices(options)]
        self._sum_embeddings: dict[str, _Embedding] = {}
        self._sum_names: list[tuple[str, Hashable]] = []
        if not self.has_graph:
            self._embed_choice_sums(options)
        rows = [(trace, self._compute_sparse(e, trace, context.cost(e))) for e, trace in samples]
        names = [name for name, n in Counter(name for _, sparse in rows for name in sparse).items() if n > 1]
        self._columns = {name: index for index, name in enumerate(names, len(groups))}
        groups += [(family, None if family == "path" else name) for family, name in names]
        group_indices = {group: index for index, group in enumerate(dict.fromkeys(groups))}
        self.column_groups = np.array([group_indices[group] for group in groups], dtype=int)
        self.group_families = np.array([FAMILIES.index(family) for family, _ in group_indices], dtype=int)
        unscaled = np.array([self._to_dense(*row) for row in rows])
        self._mean: Array = unscaled.mean(axis=0)
        self._scale = self._compute_scales(unscaled.var(axis=0))
        is_cost = self.group_families[self.column_groups] == FAMILIES.index("cost")
        self.size_direction: Array = is_cost / math.sqrt(max(is_cost.sum(), 1))
        """Its dot product with a vector is the network's standardized size, or 0 if costs are unknown."""

    def __call__(self, encoding: Encoding, trace: Trace, cost: Cost) -> Array:
        return (self._to_dense(trace, self._compute_sparse(encoding, trace, cost)) - self._mean) * self._scale

    def _embed_choices(self, options: Mapping[str, Sequence[Choice]]) -> list[str]:
        """Create an embedding for each decision in `options`, and return the group name of each column."""
        self._embeddings: dict[str, _Embedding] = {}
        tables = {name: embed_options(values) for name, values in options.items()}
        is_projected = self.has_graph and sum(t.shape[1] for t in tables.values()) > MAX_WIDTH_WITH_GRAPH
        rng, groups = np.random.default_rng(0), [""] * MAX_WIDTH * is_projected
        indices = list(range(max(map(len, options.values()), default=0)))  # shared, to save memory
        for name, table in tables.items():
            if is_projected:
                table = table @ rng.normal(size=(table.shape[1], MAX_WIDTH))
            else:
                groups += [name] * table.shape[1]
            rows = dict(zip(options[name], indices, strict=False))
            self._embeddings[name] = _Embedding(rows, table, slice(len(groups) - table.shape[1], len(groups)))
        return groups

    def _embed_choice_sums(self, options: Mapping[str, Sequence[Choice]]) -> None:
        """Create one shared embedding for each set of decisions that have equal `options`.

        Such decisions usually make the same choice for different layers, so results transfer between them.
        A graph represents that better.
        """
        names_by_options = defaultdict(list)
        for name, values in options.items():
            names_by_options[frozenset(values)].append(name)
        for names in names_by_options.values():
            if len(names) > 1:
                embedding, start = self._embeddings[names[0]], len(self._sum_names)
                self._sum_names += [("choice_sum", (names[0], i)) for i in range(embedding.table.shape[1])]
                columns = slice(start, len(self._sum_names))
                self._sum_embeddings |= dict.fromkeys(names, embedding._replace(columns=columns))

    def _compute_choice_sums(self, trace: Trace) -> SparseFeatures:
        """Sum the embeddings of the decisions in `trace` with equal options, in order of first use."""
        sums, used_columns = np.zeros(len(self._sum_names)), dict[int, None]()
        for columns, row in _select_rows(self._sum_embeddings, trace):
            sums[columns] += row
            if len(used_columns) < len(sums):
                used_columns |= dict.fromkeys((row.nonzero()[0] + columns.start).tolist())
        values = sums.tolist()
        return {self._sum_names[column]: values[column] for column in used_columns}

    def _compute_sparse(self, encoding: Encoding, trace: Trace, cost: Cost) -> SparseFeatures:
        graph = self._space.graph(encoding)
        features = compute_graph_features(graph) if graph else self._compute_choice_sums(trace)
        # Latency is excluded, because its estimate may change during a search.
        counts = {"params": cost.params, "macs": cost.macs}
        return features | {("cost", name): math.log(count) for name, count in counts.items() if count}

    def _to_dense(self, trace: Trace, features: SparseFeatures) -> Array:
        vector = np.zeros(len(self.column_groups))
        for columns, row in _select_rows(self._embeddings, trace):
            vector[columns] += row
        for name, value in features.items():
            if (column := self._columns.get(name)) is not None:
                vector[column] = value
        return vector

    def _compute_scales(self, variances: Array) -> Array:
        groups, families = self.column_groups, self.group_families[self.column_groups]
        group_variances = np.maximum(np.bincount(groups, variances, len(self.group_families))[groups], 0.02)
        # Choice sums keep their relative scales, because they are components of one embedding.
        weights = np.where(families == FAMILIES.index("choice_sum"), 1.0, 1 / group_variances)
        weights = weights * (variances > 1e-12)
        family_variances = np.bincount(families, weights * variances, len(FAMILIES))[families]
        scales: Array = np.sqrt(weights / np.maximum(family_variances, 1e-12))
        return scales
