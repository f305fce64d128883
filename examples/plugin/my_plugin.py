"""A space and an agent, as anyone would add them."""

from collections.abc import Iterator

from nasmith.agents import Agent, Context, Proposal, Request, Result
from nasmith.agents.moves import draw, mutate, trace
from nasmith.config import Config
from nasmith.layout import Layout, LayoutSpace
from nasmith.space import Chooser, Decision, Encoding


class StackConfig(Config):
    max_depth: int = 5


class StackSpace(LayoutSpace[StackConfig]):
    """A plain stack of convolutions."""

    config_type = StackConfig

    def sample(self, choose: Chooser) -> Encoding:
        encoding = {"depth": choose(Decision("depth", tuple(range(2, self.config.max_depth + 1))))}
        for layer in range(encoding["depth"]):
            for name, options in (("channels", (16, 32, 64)), ("stride", (1, 2))):
                encoding[f"{layer}.{name}"] = choose(Decision(f"{layer}.{name}", options))
        return encoding

    def layout(self, encoding: Encoding) -> Layout:
        layout = Layout(self.problem.size)
        x = layout.normed_conv(0, 16, kernel=3)
        for layer in range(encoding["depth"]):
            x = layout.cell(x, encoding[f"{layer}.channels"], 3, encoding[f"{layer}.stride"])
        layout.classify(x, self.problem.classes)
        return layout


class HillClimber(Agent[Config]):
    """Changes one decision of the best architecture so far."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__(config, context)
        self.best: tuple[float, Encoding] | None = None

    def propose(self, request: Request) -> Iterator[Proposal]:
        while self.best is None:
            yield Proposal(draw(self.space, request.rng))
        while True:
            yield Proposal(mutate(self.space, trace(self.space, self.best[1]), request.rng))

    def observe(self, result: Result) -> None:
        if (
            result.reward is not None
            and not result.borrowed
            and (not self.best or result.reward > self.best[0])
        ):
            self.best = (result.reward, result.candidate.encoding)
