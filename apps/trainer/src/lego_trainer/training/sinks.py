"""Copies of `metrics.jsonl` for TensorBoard and Weights & Biases. Only numbers and settings go there, never text."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from ..config import RunConfig
from ..errors import SetupError
from ..storage.files import replace_file

Sink = Callable[[int, dict[str, float]], None]

_PRIVATE: Any = {"harnesses": True, "vllm": {"urls", "command", "args"}}
"""Settings that may hold a key."""


@contextmanager
def open_sinks(config: RunConfig, first_step: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes a step's metrics. Steps from `first_step` on may have been sent before a resume."""
    with ExitStack() as stack:
        sinks = [stack.enter_context(_tensorboard(config, first_step))] if config.sinks.tensorboard else []
        sinks += [stack.enter_context(_wandb(config, config.sinks.wandb))] if config.sinks.wandb else []

        def send(metrics: Mapping[str, Any]) -> None:
            for sink in sinks:
                sink(metrics["step"], dict(_numbers(metrics)))

        yield send


@contextmanager
def _tensorboard(config: RunConfig, first_step: int) -> Iterator[Sink]:
    from tensorboardX import SummaryWriter  # type: ignore[import-untyped,unused-ignore]

    with SummaryWriter(str(config.out / "tensorboard"), purge_step=first_step) as writer:

        def send(step: int, numbers: dict[str, float]) -> None:
            for name, number in numbers.items():
                writer.add_scalar(name, number, step)
            writer.flush()

        yield send


@contextmanager
def _wandb(config: RunConfig, project: str) -> Iterator[Sink]:
    import wandb

    if not (identity := config.out / "wandb-id.txt").exists():
        replace_file(identity, secrets.token_hex(8))
    entity, _, name = project.rpartition("/")
    try:
        run = wandb.init(
            entity=entity or None,
            project=name,
            name=config.out.name,
            id=identity.read_text().strip(),
            resume="allow",
            dir=config.out,
            config=config.model_dump(mode="json", exclude=_PRIVATE),
            # By default it uploads the terminal's output, the command line and the state of the git repository.
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, save_code=False, quiet=True),
        )
    except wandb.Error as error:
        raise SetupError(f"sinks.wandb: {error}; run `wandb login`, or set WANDB_MODE=offline") from error
    with run:
        run.define_metric("*", step_metric="step")  # Its own counter refuses a step that a resume repeats.
        yield lambda step, numbers: run.log({**numbers, "step": step})


def _numbers(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and prefix + name not in ("step", "time"):
            yield prefix + name, value
