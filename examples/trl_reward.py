"""lego-sandbox and lego-verifier as a reward function of TRL's `GRPOTrainer`. The model's code runs only in a sandbox.

Needs lego-sandbox, lego-verifier and trl, on Linux. Run it as `python trl_reward.py [MODEL]`.
"""

import asyncio
import re
import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from lego_sandbox import LocalBackend, Spec
from lego_verifier import GraderError, HiddenTests, Verifier

PROBLEMS = {
    "Write the Python function add(a, b).": "assert add(2, 3) == 5",
    "Write the Python function is_even(n).": "assert is_even(4) and not is_even(7)",
}
FILE = 0o100644


async def tests_pass(completions: list[list[dict]], check: list[str], **_: object) -> list[float | None]:
    """TRL passes each column of the data set by its name."""
    slots = asyncio.Semaphore(8)

    async def grade(reply: str, check: str) -> float | None:
        code = block[1] if (block := re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)) else reply
        test = f"from solution import *\ndef test():\n    {check}\n".encode()
        tests = HiddenTests({"test_it.py": (FILE, test)}, fail_to_pass=["test_it.py::test"], timeout=20)
        verifier = Verifier(tests, lambda: backend.start(Spec()))
        async with slots:
            try:
                return (await verifier.grade({"solution.py": (FILE, code.encode())})).reward
            except GraderError:
                return None  # Not the model's doing, so not a 0.

    async with LocalBackend() as backend:
        return await asyncio.gather(*map(grade, [chat[-1]["content"] for chat in completions], check))


def make_trainer(name: str, steps: int = 10, lr: float = 1e-5, group_size: int = 8) -> GRPOTrainer:
    config = GRPOConfig(
        max_steps=steps,
        learning_rate=lr,
        num_generations=group_size,
        per_device_train_batch_size=group_size,
        max_completion_length=96,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        logging_steps=1,
        save_strategy="no",
    )
    rows = [{"prompt": [{"role": "user", "content": text}], "check": check} for text, check in PROBLEMS.items()]
    return GRPOTrainer(name, tests_pass, config, Dataset.from_list(rows))


if __name__ == "__main__":
    make_trainer(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct").train()
