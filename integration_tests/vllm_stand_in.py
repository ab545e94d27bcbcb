"""A program that takes vLLM's options and serves its development routes from plain transformers.

It stands in for vLLM in CI, where that cannot be installed. `--fault` makes it answer 200 and do the wrong thing.
"""

import argparse
import asyncio
import copy
import hashlib

import numpy as np
import torch
from aiohttp import web
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lego_proxy import Generation, ScriptedServer
from lego_proxy.vllm import PROBE_ID


class StandIn(ScriptedServer):
    def __init__(self, folder, fault=None, dtype="float32"):
        super().__init__(None, token_seconds=0.002, refuse_when_paused=True)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
        self.fault, self.adapters, self.name = fault, {}, "base"

    async def _handle(self, request):
        match request.path:
            case "/weight_checker":
                return web.json_response({"checksums": self.checksums()})
            case "/collective_rpc":
                self.reload(load_file(f"{(await request.json())['kwargs']['weights_path']}/model.safetensors"))
            case "/v1/load_lora_adapter" if self.fault != "nothing":
                body = await request.json()
                adapted = PeftModel.from_pretrained(copy.deepcopy(self.model), body["lora_path"])
                self.adapters[body["lora_name"]] = body["lora_path"], adapted
            case "/v1/unload_lora_adapter":
                del self.adapters[(await request.json())["lora_name"]]
            case "/v1/models":
                adapters = [{"id": name, "root": path} for name, (path, _) in self.adapters.items()]
                return web.json_response({"data": [{"id": self.name, "max_model_len": 2048}, *adapters]})
            case "/weight_info":
                return web.json_response({"weight_version": self._version})
            case "/reset_prefix_cache":
                return web.json_response({"success": self.fault != "cache"})
            case path if path != "/v1/load_lora_adapter":
                return await super()._handle(request)
        return web.Response(text="Success")

    def checksums(self):
        """As in vLLM, the attention's matrices are fused, so they have no name or hash in common with the learner's."""
        digests = {}
        for name, weight in self.model.named_parameters():
            fused = name.replace("q_proj", "qkv_proj").replace("k_proj", "qkv_proj").replace(".v_proj", ".qkv_proj")
            digest = digests.setdefault(f"dp0:pp0:pcp0:tp0:{fused}", hashlib.sha256())
            digest.update(weight.detach().reshape(-1).view(torch.uint8).numpy())
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def reload(self, weights):
        if self.fault != "nothing":
            self.model.load_state_dict(weights, strict=False)
        if self.fault == "corrupt" and self._version != "default":  # As when a kernel reads weights in another layout.
            self.model.model.layers[0].mlp.act_fn = torch.nn.Tanh()

    async def _answer(self, body):
        self._chosen = self.adapters[body["model"]][1] if "model" in body else self.model
        return await super()._answer(body)

    async def _generate(self, request):
        ids, logprobs = torch.tensor(request.prompt, dtype=torch.long)[None], []
        with torch.no_grad():
            while len(logprobs) < request.max_tokens:
                logits = self._chosen(ids, logits_to_keep=1).logits[0, -1].float() / request.temperature
                probing = request.rollout_id == PROBE_ID  # The client asks for the likeliest token's logprob.
                token = logits.argmax()[None] if probing else torch.multinomial(logits.softmax(-1), 1)
                logprobs.append(logits.log_softmax(-1)[token].item())
                ids = torch.cat([ids, token[None]], 1)
        return Generation(ids[0, len(request.prompt) :].numpy(), np.array(logprobs), np.zeros(len(logprobs)), "length")


async def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in ("--model", "--host", "--port", "--dtype", "--fault"):
        parser.add_argument(option)
    args, _ = parser.parse_known_args()
    async with StandIn(args.model, args.fault, args.dtype).listen(args.host, int(args.port)):
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main())
