"""Where torch is installed, what the libraries leave unimported."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import aiohttp

from lego_proxy import ScriptedEngine, ScriptedServer


def test_the_proxy_serves_a_reply_without_loading_torch(tmp_path):
    async def ask(proxy):
        admin = re.search(r"admin at (\S+)", (await proxy.stdout.readline()).decode())[1]
        async with aiohttp.ClientSession() as http:
            opened = await (await http.post(f"{admin}/rollouts", headers={"Authorization": "Bearer secret"})).json()
            body, key = {"messages": [{"role": "user", "content": "Hi."}]}, {"x-api-key": opened["api_key"]}
            return await (await http.post(f"{opened['base_url']}/v1/messages", json=body, headers=key)).json()

    async def main():
        async with ScriptedServer(ScriptedEngine([[19556, 2]])).listen() as url:
            command = [Path(sys.executable).with_name("lego-proxy"), "serve", "--engine", url, "--store", tmp_path]
            command += ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "0", "--admin-port", "0"]
            env = os.environ | {"LEGO_PROXY_ADMIN_TOKEN": "secret"}
            proxy = await asyncio.create_subprocess_exec(*command, env=env, stdout=subprocess.PIPE)
            try:
                return await ask(proxy), Path(f"/proc/{proxy.pid}/maps").read_text()
            finally:
                proxy.terminate()
                await proxy.wait()

    reply, loaded = asyncio.run(main())
    assert reply["content"] == [{"type": "text", "text": "Hello"}]
    assert "tokenizers" in loaded and "libtorch" not in loaded


def test_lego_gspo_leaves_torchs_compiler_until_it_is_needed():
    code = "import sys, lego_gspo; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
