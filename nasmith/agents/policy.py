"""PPO's LSTM controller. This is the only agent module that imports torch."""

import base64
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nasmith.agents import Context, Proposal
from nasmith.agents.moves import Trace, collect_decisions
from nasmith.agents.threads import use_single_thread
from nasmith.space import Choice, Decision

MAX_TOKENS, SHARED_TOKENS = 2048, 32
"""Each choice from `collect_decisions` has a token. Other choices are hashed to the shared tokens."""
EMBEDDING_SIZE = 16
MAX_RATIO = 3.0


class Episode(NamedTuple):
    trace: Trace
    advantage: float
    log_probs: Sequence[float] | None
    """The log-probability of each choice when it was sampled. None if the policy did not sample it."""


def _use_single_torch_thread() -> AbstractContextManager[None]:
    # Torch sizes a thread's pool on first use, which would undo a limit that was set earlier.
    torch.get_num_threads()
    return use_single_thread()


class Policy:
    def __init__(self, context: Context, hidden_size: int, learning_rate: float) -> None:
        self._space = context.space
        pairs = ((name, o) for name, options in collect_decisions(self._space).items() for o in options)
        self._tokens = {pair: i for i, pair in enumerate(islice(pairs, MAX_TOKENS), 1 + SHARED_TOKENS)}
        self._get_tokens = lru_cache(MAX_TOKENS)(self._compute_tokens)
        size = 1 + SHARED_TOKENS + len(self._tokens)
        # The modules are created uninitialized, because torch would draw values from its global generator.
        self._embedding = nn.Embedding(size, EMBEDDING_SIZE, _weight=torch.empty(size, EMBEDDING_SIZE))
        self._cell = nn.LSTMCell(EMBEDDING_SIZE, hidden_size, device="meta").to_empty(device="cpu")
        self._head = nn.Linear(hidden_size, size, device="meta").to_empty(device="cpu")
        self._parameters = list(nn.ModuleList([self._embedding, self._cell, self._head]).parameters())
        generator = torch.Generator().manual_seed(context.rng("weights").getrandbits(63))
        with _use_single_torch_thread():
            for parameter in self._parameters:
                nn.init.uniform_(parameter, -0.1, 0.1, generator=generator)
            nn.init.zeros_(self._head.bias)
        self._optimizer = torch.optim.Adam(self._parameters, learning_rate, fused=True)

    def _compute_tokens(self, decision: Decision) -> NDArray[np.int64]:
        pairs = ((decision.name, option) for option in decision.options)
        tokens = [self._tokens.get(p) or 1 + zlib.crc32(repr(p).encode()) % SHARED_TOKENS for p in pairs]
        return np.array(tokens, dtype=np.int64)

    def sample(self, rng: Random) -> Proposal:
        """Return an encoding sampled with `rng`. Its note has the log-probabilities and the entropy."""
        state, token, entropy = None, 0, 0.0
        chosen_log_probs: list[float] = []

        def choose(decision: Decision) -> Choice:
            nonlocal state, token, entropy
            state = self._cell(self._embedding.weight[token : token + 1], state)
            tokens = self._get_tokens(decision)
            logits = self._head(state[0]).numpy()[0, tokens].astype(float)
            log_probs = logits - np.logaddexp.reduce(logits)
            (index,) = rng.choices(range(len(tokens)), np.exp(log_probs).tolist())
            token = int(tokens[index])
            entropy -= float(np.exp(log_probs) @ log_probs)
            chosen_log_probs.append(round(float(log_probs[index]), 4))
            return decision.options[index]

        with _use_single_torch_thread(), torch.no_grad():
            encoding = self._space.sample(choose)
        return Proposal(encoding, {"log_probs": chosen_log_probs, "entropy": round(entropy, 4)})

    def update(self, episodes: Sequence[Episode], epochs: int, clip: float, entropy_weight: float) -> None:
        """Take `epochs` policy gradient steps on `episodes`, with ratios clipped to 1 ± `clip`.

        Each ratio is relative to the policy that sampled the choice.
        """
        if not (step_count := max(len(episode.trace) for episode in episodes)):
            return
        option_count = max(len(decision.options) for episode in episodes for decision, _ in episode.trace)
        token_array = np.zeros((len(episodes), step_count, option_count), dtype=np.int64)
        action_array = np.zeros((len(episodes), step_count, 1), dtype=np.int64)
        log_prob_array = np.full((len(episodes), step_count), np.nan, dtype=np.float32)
        for row, (trace, _, recorded) in enumerate(episodes):
            for step, (decision, choice) in enumerate(trace):
                token_array[row, step, : len(decision.options)] = self._get_tokens(decision)
                action_array[row, step] = decision.options.index(choice)
            if recorded is not None and len(recorded) == len(trace):
                log_prob_array[row, : len(trace)] = recorded
        with _use_single_torch_thread(), torch.enable_grad():
            tokens, actions, old = map(torch.from_numpy, (token_array, action_array, log_prob_array))
            advantage, mask = torch.tensor([[episode.advantage] for episode in episodes]), tokens[..., 0] > 0
            for _ in range(epochs):
                log_probs = self._compute_log_probs(tokens, actions)
                new = log_probs.gather(2, actions)[..., 0]
                old = torch.where(old.isnan(), new.detach(), old)
                # PPO's clipping does not bound the ratio of a stale episode with a negative advantage.
                ratio = (new - old).clamp(max=float(np.log(MAX_RATIO))).exp()
                objective = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                entropy = -(log_probs.exp() * log_probs).sum(2)
                self._optimizer.zero_grad()
                (-(objective + entropy_weight * entropy)[mask].mean()).backward()
                self._optimizer.step()

    def _compute_log_probs(self, tokens: Tensor, actions: Tensor) -> Tensor:
        """Return log-probabilities by episode, step and option, given the chosen indices `actions`.

        `tokens` has the same shape, and holds each option's token, padded with 0.
        """
        inputs = self._embedding(nn.functional.pad(tokens.gather(2, actions)[:, :-1, 0], (1, 0)))
        state, outputs = None, []
        for step_input in inputs.unbind(1):
            state = self._cell(step_input, state)
            outputs.append(state[0])
        logits: Tensor = self._head(torch.stack(outputs, 1)).gather(2, tokens)
        return logits.masked_fill(tokens == 0, -1e9).log_softmax(2)

    def snapshot(self) -> list[dict[str, str]]:
        """Return the value and the Adam state of each parameter, as little-endian float32 in base64."""
        states = ({"value": p, **self._optimizer.state.get(p, {})} for p in self._parameters)
        return [{name: _encode_tensor(tensor) for name, tensor in state.items()} for state in states]

    def restore(self, snapshot: Any) -> None:
        for parameter, encoded_state in zip(self._parameters, snapshot, strict=True):
            state = self._optimizer.state[parameter]
            for name, text in encoded_state.items():
                tensor = torch.tensor(np.frombuffer(base64.b64decode(text), "<f4"))
                state[name] = tensor.view(() if name == "step" else parameter.shape)
            parameter.data = state.pop("value")


def _encode_tensor(tensor: Tensor) -> str:
    return base64.b64encode(tensor.detach().numpy().astype("<f4").tobytes()).decode()
