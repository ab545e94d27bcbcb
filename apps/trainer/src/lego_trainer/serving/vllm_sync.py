"""Gives vLLM servers new weights, and takes no 200 for proof.

Whole weights: pause, transfer, compare checksums, set the version, clear the prefix cache, resume. The pause aborts
running requests, and the proxy goes on from their last token, so each token keeps its own version and routes.
An adapter needs no pause: each version has a name of its own, which requests and the prefix cache go by.
Either way, a sample from each server is then scored by the learner, which shows weights that arrived corrupt.
"""

import asyncio
import hashlib
import os
import secrets
import shutil
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lego_proxy import EngineError, EngineUnavailableError, GenerateRequest, Trace, VllmEngine

from ..config import RunConfig
from ..errors import RunError, SetupError
from ..learner import Learner
from ..workers.hosting import Ranks, Worker, WorkerLostError, all_or_none
from ..workers.rank_work import is_first_rank
from .checksums import Digests, disagreement
from .control import Control
from .nccl import broadcast_weights

PROBES = ("def mean(values):\n", "The test fails because", "import os\nimport sys\n\n", "To fix the bug, first")
_PROBE_TOKENS, _HASH_THREADS = 32, 8


class VllmReplica:
    def __init__(self, control: Control, worker: Worker | None) -> None:
        """Only a server that the trainer started has a `worker`."""
        self.control, self.address, self.worker = control, control.url, worker
        self.label: str | None = None
        self.adapter: str | None = None
        self.holds: Digests | None = None
        self.lost = False

    @classmethod
    async def connect(cls, url: str, config: RunConfig, worker: Worker | None = None) -> "VllmReplica":
        control = Control(url, config.vllm.timeout)
        longest = max(model.get("max_model_len") or 0 for model in (await control.models()).values())
        if longest < config.rollout.max_context_tokens:
            raise SetupError(
                f"{url} takes {longest} tokens; raise its --max-model-len, or lower rollout.max_context_tokens"
            )
        return cls(control, worker)

    async def require_serving(self, model: str) -> None:
        """Without a learner nothing is sent, so a measurement is of whatever the server holds."""
        served = [f"{name} {details.get('root', '')}" for name, details in (await self.control.models()).items()]
        if not any(Path(model).name.lower() in names.lower() for names in served):
            raise SetupError(f"{self.address} serves {served[0].split()[0]}, not {model}; start it with that model")
        if (label := await self.control.label()) not in ("default", "0"):
            raise SetupError(f"{self.address} holds step {label} of some run, not {model}; restart it")

    async def check(self) -> None:
        await self.control.get("/health")
        has_adapter = not self.adapter or self.adapter in await self.control.models()
        if self.lost or not has_adapter or self.label not in (None, await self.control.label()):
            raise WorkerLostError(f"{self.address} has lost its weights")

    async def close(self) -> None:
        if self.worker:
            await self.worker.close()


class VllmSync:
    def __init__(self, config: RunConfig, way: str, ranks: Ranks, probes: list[list[int]], initial: Digests) -> None:
        """`initial` holds the digests of the untrained model, which a new server has."""
        self._config, self._way, self._ranks, self._probes, self._initial = config, way, ranks, probes, initial
        self._run = f"lego-{secrets.token_hex(4)}"  # A resumed run must not be taken for the one that crashed.
        self._folder = config.out / "sync"
        self._digests: tuple[int, Digests] | None = None

    def adapter(self, version: int) -> str | None:
        return f"{self._run}-{version}" if self._way == "lora" else None

    async def send(self, replicas: Sequence[Any], version: int) -> dict[str, float]:
        await (self._send_adapter if self._way == "lora" else self._send_weights)(replicas, version)
        return await self._probe(replicas, version)

    async def _send_weights(self, replicas: Sequence[VllmReplica], version: int) -> None:
        if not self._digests or self._digests[0] != version:
            self._digests = version, await self._ranks.run(weight_digests)
        new, before = self._digests[1], {}
        folder = await self._write(_write_weights, version, keep=1) if self._way == "disk" else None

        async def pause(replica: VllmReplica) -> None:
            before[replica] = await replica.control.checksums()
            await replica.control.post("/pause?mode=abort")
            if folder:
                reload = {"weights_path": str(folder)}
                await replica.control.post("/collective_rpc", method="reload_weights", kwargs=reload)

        async def resume(replica: VllmReplica) -> None:
            control, known = replica.control, replica.holds is not None or replica.worker is not None
            after = await control.checksums()
            if wrong := disagreement(replica.holds or self._initial, new, before[replica], after, known):
                raise RunError(f"{control.url} accepted version {version} by {self._way}, but {wrong}; see its log")
            await control.post("/update_weight_version", new_version=str(version))
            await control.clear_prefix_cache()
            await control.post("/resume")
            replica.label, replica.holds = str(version), new
            if await control.label() != replica.label:
                raise RunError(f"{control.url} did not take the label {version}, so tokens' ages would be wrong")

        await _each(replicas, pause)
        if not folder and (servers := [replica.control for replica in replicas if not replica.lost]):
            await self._broadcast(servers)
        await _each(replicas, resume)

    async def _broadcast(self, servers: list[Control]) -> None:
        try:
            await asyncio.wait_for(self._ranks.run(broadcast_weights, servers), self._config.vllm.timeout)
        except TimeoutError:
            raise RunError("the NCCL sync is over vllm.timeout; a replica may have died in it, so resume") from None

    async def _send_adapter(self, replicas: Sequence[VllmReplica], version: int) -> None:
        kept = self._config.loop.max_lag + 2  # No request can be older.
        name, folder = self.adapter(version), await self._write(Learner.export_adapter, version, kept)
        current = {self.adapter(older) for older in range(version - kept + 1, version + 1)}

        async def load(replica: VllmReplica) -> None:
            control = replica.control
            for model in await control.models():
                if model == name or (model.startswith(self._run) and model not in current):
                    await control.post("/v1/unload_lora_adapter", lora_name=model)
            await control.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
            await control.post("/resume")  # A run that crashed may have left it paused.
            if (await control.models()).get(str(name), {}).get("root") != str(folder):
                raise RunError(f"{control.url} accepted the adapter {name}, but does not serve it; see its log")
            replica.adapter = name

        await _each(replicas, load)

    async def _write(self, write: Callable[[Learner, Path], None], version: int, keep: int) -> Path:
        wanted = [self._folder / f"{self._run}-{older}" for older in range(version - keep + 1, version + 1)]
        for stale in set(self._folder.glob("*")) - set(wanted):
            await asyncio.to_thread(shutil.rmtree, stale)
        if not wanted[-1].exists():
            wanted[-1].mkdir(parents=True)
            await self._ranks.run(write, wanted[-1])
        return wanted[-1]

    async def _probe(self, replicas: Sequence[VllmReplica], version: int) -> dict[str, float]:
        samples: dict[VllmReplica, list[Trace]] = {}
        temperature = self._config.rollout.temperature  # The learner scores at this one.
        prompts = [np.array(probe, np.int32) for probe in self._probes]
        requests = [
            GenerateRequest("sync-probe", prompt, _PROBE_TOKENS, temperature, (), version) for prompt in prompts
        ]

        async def sample(replica: VllmReplica) -> None:
            async with VllmEngine(replica.address, api_key=os.environ.get("VLLM_API_KEY")) as engine:
                samples[replica] = await all_or_none([_sample(engine, each, replica.adapter) for each in requests])

        await _each(replicas, sample)
        if not samples:
            return {}
        scores, gaps, pearsons = await self._ranks.run(Learner.score, list(samples.values())), [], []
        for (replica, traces), ours in zip(samples.items(), scores, strict=True):
            theirs = np.concatenate([trace.logprobs[trace.mask] for trace in traces])
            gaps.append(float(np.abs(ours - theirs).mean()))
            pearsons.append(float(np.corrcoef(np.exp(ours), np.exp(theirs))[0, 1]))
            if not gaps[-1] <= self._config.vllm.tolerance:
                raise RunError(
                    f"with version {version}, the logprobs of {replica.address} are {gaps[-1]:.3f} from the learner's "
                    f"on average, over vllm.tolerance; its weights are corrupt, or it serves another model"
                )
        return {"sync_gap": max(gaps), "sync_pearson": min(pearsons)}


async def _each(replicas: Sequence[VllmReplica], step: Callable[[VllmReplica], Awaitable[None]]) -> None:
    async def attempt(replica: VllmReplica) -> None:
        try:
            await step(replica)
        except (WorkerLostError, EngineUnavailableError):
            replica.lost = True
        except EngineError as error:
            raise RunError(str(error)) from error

    await all_or_none([attempt(replica) for replica in replicas if not replica.lost])


async def _sample(engine: VllmEngine, request: GenerateRequest, adapter: str | None) -> Trace:
    reply = await engine.generate(request, model=adapter)
    token_ids = np.concatenate([request.prompt, reply.token_ids])
    mask, before = np.arange(len(token_ids)) >= len(request.prompt), (len(request.prompt), 0)
    return Trace(token_ids, mask, np.pad(reply.logprobs, before), np.pad(reply.versions, before), reply.routes)


def _write_weights(learner: Learner, folder: Path) -> None:
    learner.export(folder, learner.policy.dtype)


def weight_digests(learner: Learner) -> dict[str, str]:
    """On every rank, as they all join each gather. Rank 0 hashes, a few tensors at a time."""

    def digest(tensor: Tensor) -> str:
        return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().data).hexdigest()

    hashing: list[tuple[str, Future[str]]] = []
    with ThreadPoolExecutor(_HASH_THREADS) as pool:
        for name, tensor in learner.weights():
            if is_first_rank():
                hashing.append((name, pool.submit(digest, tensor.detach().cpu().contiguous())))
            if len(hashing) > _HASH_THREADS:
                hashing[-_HASH_THREADS - 1][1].result()
    return {name: future.result() for name, future in hashing}
