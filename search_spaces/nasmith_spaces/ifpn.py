"""i-FPN (Wang et al., 2020): a pyramid that is the fixed point of one shared transform."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from nasmith.models.graph import Graph, GraphBuilder
from nasmith.pyramid.neck_specs import ImplicitNeckSpec
from nasmith.pyramid.space import NeckConfig, NeckSpace
from nasmith.space import Choice, Chooser, Decision, Encoding, compute_digest

_PAPER_ENCODING = {"form": "pyramid", "blocks": 1, "solver": "broyden", "steps": 15, "tolerance": 0.01}


class ImplicitConfig(NeckConfig):
    stacks: Literal[1] | None = Field(1, description="Always 1: `steps` sets the depth.")
    anytime: Literal[False] = False
    dropblock: float = Field(0, ge=0, le=0, description="Always 0: it would change G during a solve.")
    solvers: tuple[Literal["unroll", "broyden"], ...] = Field(("unroll", "broyden"), min_length=1)
    steps: tuple[Annotated[int, Field(ge=2, le=40)], ...] = Field((2, 3, 4, 6, 8, 15), min_length=1)
    tolerances: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = Field((0.01, 0.03, 0.1), min_length=1)


class ImplicitSpace(NeckSpace[ImplicitConfig]):
    """Implicit necks: the form of G, which levels each level reads, and the solver."""

    config_type = ImplicitConfig
    named: ClassVar[Mapping[str, Encoding]] = {
        "i-fpn": _PAPER_ENCODING,
        "i-fpn-dense": {**_PAPER_ENCODING, "form": "dense"},
        "i-fpn-unrolled": {"form": "pyramid", "blocks": 1, "solver": "unroll", "steps": 4},
    }

    def _get_links(self, form: object) -> dict[str, tuple[int, int]]:
        """Return the source and target level of each link that `form` allows, by decision name."""
        return {
            f"{source}to{target}": (source, target)
            for target in self.levels
            for source in self.levels
            if source != target and (form == "dense" or abs(source - target) == 1)
        }

    def sample(self, choose: Chooser) -> Encoding:
        encoding: dict[str, Choice] = {}

        def add_decision(name: str, options: Sequence[Choice]) -> Choice:
            return encoding.setdefault(name, choose(Decision(name, tuple(dict.fromkeys(options)))))

        form = add_decision("form", ("pyramid", "dense"))
        add_decision("blocks", (0, 1))
        if add_decision("solver", self.config.solvers) == "broyden":
            add_decision("tolerance", self.config.tolerances)
        add_decision("steps", self.config.steps)
        for name in self._get_links(form):
            add_decision(name, (0, 1))
        return encoding

    def choices(self, encoding: Encoding) -> dict[str, Choice]:
        """Enable the links that `encoding` omits."""
        choices = super().choices(encoding)
        return {**dict.fromkeys(self._get_links(choices.get("form")), 1), **choices}

    def get_neck_spec(self, encoding: Encoding) -> ImplicitNeckSpec:
        active = {link for name, link in self._get_links(encoding["form"]).items() if encoding[name]}
        links = tuple(
            tuple(i for i, source in enumerate(self.levels) if source == target or (source, target) in active)
            for target in self.levels
        )
        solver_args = encoding["solver"], encoding["steps"], encoding.get("tolerance", 0)
        return ImplicitNeckSpec(links, encoding["form"] == "dense", bool(encoding["blocks"]), *solver_args)

    def graph(self, encoding: Encoding) -> Graph:
        """Return the graph of one solver step, for the surrogate's features and for diagrams."""
        builder, neck, levels = GraphBuilder(self.levels), self.get_neck_spec(encoding), self.levels
        nodes = list(range(len(levels)))
        if neck.blocks:
            nodes = [builder.add([node, builder.conv(builder.conv(node, 3), 3)]) for node in nodes]

        def add_link(source: int, target: int) -> int:
            kernel = 1 if neck.dense and source >= target else 3
            return builder.resize(builder.conv(nodes[source], kernel), levels[source], levels[target])

        terms = ([add_link(source, target) for source in row] for target, row in enumerate(neck.links))
        return builder.finish(*map(builder.add, terms))

    def key(self, encoding: Encoding) -> str:
        return compute_digest(repr(tuple(self.get_neck_spec(encoding))))

    def starts(self) -> list[Encoding]:
        step_count = min(self.config.steps, key=lambda steps: abs(steps - 3))
        encoding = {"form": "pyramid", "blocks": 1, "solver": "unroll", "steps": step_count}
        return [self.parse(encoding)] if "unroll" in self.config.solvers else []

    def scales(self) -> list[dict[str, int]]:
        depths = {scale["width"]: scale["head_depth"] for scale in reversed(super().scales())}
        return [{"width": width, "head_depth": depth} for width, depth in sorted({24: 1, **depths}.items())]

    def proxy_settings(self) -> dict[str, Any]:
        return {k: v for k, v in super().proxy_settings().items() if k in ("width", "head_depth")}
