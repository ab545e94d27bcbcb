"""One request's state while it runs."""

import numpy as np
from numpy.typing import NDArray

from lego_proxy import GenerateRequest, Generation

from .prefixes import Tokens


class Row:
    def __init__(self, request: GenerateRequest) -> None:
        self.request = request
        self.random = np.random.default_rng(request.seed)
        self.tokens: Tokens = np.asarray(request.prompt, np.int32)
        self.cached = 0
        """Positions whose keys, values and routes are computed under the current weights."""
        self.routes: list[NDArray[np.int16]] = []
        self._routes_before_swap: list[NDArray[np.int16]] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    @property
    def stopped(self) -> bool:
        return bool(self._logprobs) and int(self.tokens[-1]) in self.request.stop_token_ids

    @property
    def done(self) -> bool:
        return self.stopped or len(self._logprobs) >= self.request.max_tokens

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens = np.append(self.tokens, np.int32(token))
        self._logprobs.append(logprob)
        self._versions.append(version)

    def forget_cache(self) -> None:
        """The routes reported stay those under which each token was sampled."""
        self._routes_before_swap = self._reported_routes()
        self.cached, self.routes = 0, []

    def generation(self) -> Generation:
        routes = self._reported_routes()
        return Generation(
            token_ids=self.tokens[len(self.request.prompt) :],
            logprobs=np.array(self._logprobs, np.float32),
            versions=np.array(self._versions, np.int32),
            finish="stop" if self.stopped else "length",
            routes=np.stack(routes)[self.request.routes_from :] if routes else None,
        )

    def _reported_routes(self) -> list[NDArray[np.int16]]:
        return self._routes_before_swap + self.routes[len(self._routes_before_swap) :]
