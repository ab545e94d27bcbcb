"""The proof of a sync, the NCCL protocol, and what a restarted server may serve."""

import asyncio
import base64
import hashlib
import queue
import threading

import numpy as np
import pytest
import torch

from lego_proxy import GenerateRequest, ScriptedEngine, ScriptedServer
from lego_trainer.config import load_config
from lego_trainer.errors import RunError
from lego_trainer.serving import nccl
from lego_trainer.serving.checksums import disagreement
from lego_trainer.serving.control import Control
from lego_trainer.serving.routing import RoutedEngine, Routing
from lego_trainer.serving.vllm_process import ServerPlan, server_command

OLD = {
    "model.norm.weight": "n0",
    "model.layers.0.mlp.experts.0.up.weight": "e0",
    "model.layers.0.self_attn.q.weight": "q0",
}
NEW = {name: digest[0] + "1" for name, digest in OLD.items()}


def engine(norm, experts, attention, worker="tp0"):
    names = "norm.weight", "layers.0.mlp.experts.w13", "layers.0.self_attn.qkv.weight"
    return {f"{worker}:language_model.model.{n}": d for n, d in zip(names, (norm, experts, attention), strict=True)}


@pytest.mark.parametrize(
    ("after", "complaint"),
    [
        (engine("n1", "x", "y"), None),
        (engine("n0", "a", "b"), "its norm.weight is not the learner's"),
        (engine("garbage", "x", "y"), "its norm.weight is not the learner's"),
        (engine("n1", "a", "y"), "its layers.0.mlp has not changed, and the learner's has"),
    ],
)
def test_checksums_tell_a_whole_sync_from_a_partial_one(after, complaint):
    assert disagreement(OLD, NEW, engine("n0", "a", "b"), after, True) == complaint


def test_no_alarm_without_cause_and_one_for_a_single_stuck_worker():
    same, packed = engine("n0", "a", "b"), hashlib.sha256().hexdigest()
    assert disagreement(OLD, OLD, same, same, True) is None
    assert disagreement(OLD, NEW, engine("n0", packed, packed), engine("n1", packed, packed), True) is None
    assert disagreement(OLD, NEW, engine("n1", "x", "y"), engine("n1", "x", "y"), False) is None
    second = engine("shard", "c", "d", "tp1")
    assert (
        disagreement(OLD, NEW, same | second, engine("n1", "x", "y") | second, True)
        == "none of its weights has changed"
    )


def test_each_broadcast_meets_a_request_that_lists_it(monkeypatch):
    """As in NCCL, neither side returns until the other has entered."""
    monkeypatch.setattr(nccl, "_BUCKET_BYTES", 40)
    weights, meeting = {f"w{n}": torch.full((n, 2), n, dtype=torch.bfloat16) for n in range(1, 8)}, threading.Barrier(3)

    class Server:
        def __init__(self, size):
            self.size, self.calls, self.received, self.wire = size, [], {}, queue.Queue()

        async def get(self, path):
            return {"world_size": self.size}

        async def post(self, path, **body):
            await asyncio.to_thread(self.handle, path, **body)

        def handle(self, path, init_info=None, update_info=None, **_):
            self.calls.append(path)
            if init_info:
                self.group = init_info
            if init_info or update_info:
                meeting.wait(10)
            for name, dtype, shape in zip(*(update_info or {}).values(), strict=True):
                self.received[name] = tensor = self.wire.get(timeout=10)
                assert (tensor.dtype, list(tensor.shape)) == (getattr(torch, dtype), shape)

    class Channel:
        unique_id = bytes(range(128))

        def join(self, world_size):
            meeting.wait(10)

        def close(self):
            pass

        def broadcast(self, tensors):
            meeting.wait(10)
            for tensor in tensors:
                for server in servers:
                    server.wire.put(tensor)

    nccl.send(weights.items(), servers := [Server(4), Server(2)], Channel())
    assert [(server.group["rank_offset"], server.group["world_size"]) for server in servers] == [(1, 7), (5, 7)]
    for server in servers:
        assert base64.b64decode(server.group["nccl_unique_id_b64"]) == Channel.unique_id and server.received == weights
        middle = ["/update_weights"] * 3
        assert server.calls == [
            "/init_weight_transfer_engine",
            "/start_weight_update",
            *middle,
            "/finish_weight_update",
            "/shutdown_weight_transfer_engine",
        ]


@pytest.mark.parametrize("refused", ["/init_weight_transfer_engine", "/update_weights"])
def test_a_servers_refusal_is_heard_although_nccl_still_waits_for_that_server(refused):
    aborted = threading.Event()

    class Server:
        async def get(self, path):
            return {"world_size": 1}

        async def post(self, path, **_):
            if path == refused:
                raise RunError("Weight transfer not configured")

    class Channel:
        unique_id, close = bytes(128), aborted.set

        def join(self, world_size):
            assert refused == "/update_weights" or aborted.wait(10)

        def broadcast(self, tensors):
            assert aborted.wait(10)

    with pytest.raises(RunError, match="not configured"):
        nccl.send([("w", torch.zeros(1))], [Server()], Channel())
    assert aborted.wait(10)


def test_a_server_loads_no_vision_tower_since_no_sync_would_bring_it(tmp_path):
    (tmp_path / "run.toml").write_text('model.name = "m"\ntasks.train = "t"')
    argv, _ = server_command(load_config(tmp_path / "run.toml", {}), ServerPlan("nccl", "bfloat16", False, 0.9), 1)
    assert "--language-model-only" in argv


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_nccl_channel_opens_a_group_of_one(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    channel, tensor = nccl.NcclChannel(), torch.arange(6, dtype=torch.bfloat16, device="cuda")
    channel.join(1)
    channel.broadcast([tensor, tensor.cpu().view(2, 3).T])
    channel.close()
    assert len(channel.unique_id) == 128 and tensor.tolist() == list(range(6))


def test_a_request_waits_out_a_server_that_came_back_with_old_weights():
    async def main():
        async with ScriptedServer(ScriptedEngine(lambda _: [1, 2])).listen() as url:
            routed = RoutedEngine(4)
            routed.route(Routing((url,), version=3))
            asking = asyncio.ensure_future(routed.generate(GenerateRequest("r", np.array([1], np.int32), 2, 1.0, ())))
            assert not (await asyncio.wait([asking], timeout=0.3))[0]
            await Control(url, 10).post("/update_weight_version", new_version="3")
            generation = await asking
            await routed.close()
            return generation.versions.tolist()

    assert asyncio.run(main()) == [3, 3]
