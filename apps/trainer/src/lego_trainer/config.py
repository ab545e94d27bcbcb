"""Every setting of a run. A key that is not here is an error, never ignored."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from .errors import SetupError

_Path = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
_Count = Annotated[int, Field(ge=1)]
_Positive = Annotated[float, Field(gt=0)]
_NonNegative = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class ModelConfig(_Section):
    name: str
    """A Hugging Face model name, or a folder."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if there is one."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """For computing; master weights are float32. `auto` takes bfloat16 where the hardware has it."""
    renderer: str = "auto"
    """The chat format. `auto` recognises the model, or else uses its own template."""


class TasksConfig(_Section):
    train: _Path
    """A folder of Harbor task folders."""
    validation: _Path | None = None
    """Another, with tasks that are never trained on."""


class RolloutConfig(_Section):
    harness: str = "repair"
    """The agent program."""
    max_turns: _Count = 3
    """Model calls per rollout."""
    max_reply_tokens: _Count = 1024
    """Sampled tokens per call."""
    max_context_tokens: _Count = 32768
    """Prompt and reply together; at most the model's own limit is used."""
    temperature: _Positive = 1.0
    """For training. There is no top-p or top-k: they would bias the ratio."""
    history: Literal["restore", "literal"] = "restore"
    """Whether a turn that the harness rewrote gets its sampled tokens back."""
    request_timeout: _Positive = 1800
    """Seconds that one call may wait for the engine, before its rollout counts as our failure."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 64
    """Rollouts that run at once."""


class LoopConfig(_Section):
    groups_per_step: _Count = 8
    """Tasks per update."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts per task."""
    max_lag: Annotated[int, Field(ge=0)] = 1
    """The most updates between sampling a token and training on it. 0 is synchronous."""
    checkpoint_every: _Count = 10
    """Steps between checkpoints. The newest is kept."""


class LossConfig(_Section):
    correction_cap: _Positive = 2.0
    """The cap on a token's importance weight from the sampling policy to the learner's."""
    shuffle_rewards: bool = False
    """A control experiment: shuffle rewards inside each group, so that nothing can be learned."""


class LearnerConfig(_Section):
    lr: _Positive = 1e-6
    """AdamW's constant learning rate."""
    weight_decay: _NonNegative = 0.01
    """AdamW's weight decay."""
    max_grad_norm: _Positive = 1.0
    """The gradient is scaled down to this norm."""
    micro_batch_tokens: _Count = 4096
    """Tokens per forward pass, shared prefixes counted once. A longer rollout gets a pass of its own."""


class EngineConfig(_Section):
    max_batch: _Count = 64
    """Requests decoded together."""
    cache_mb: _Count = 2048
    """KV cache: half for running requests, half for prefixes that may come again."""


class ValidationConfig(_Section):
    every: _Count = 10
    """Steps between validations. There is also one before the first step and after the last."""
    samples: _Count = 1
    """Rollouts per task."""
    temperature: _NonNegative = 0.7
    """0 is greedy."""


class RunConfig(_Section):
    out: _Path
    """The run folder; by default `runs/NAME` beside NAME.toml."""
    seed: Annotated[int, Field(ge=0)] = 0
    """For the order of tasks and for sampling."""
    steps: Annotated[int, Field(ge=0)] = 100
    """Updates in all. Raise it to continue a finished run."""
    model: ModelConfig
    tasks: TasksConfig
    rollout: RolloutConfig = RolloutConfig()
    loop: LoopConfig = LoopConfig()
    loss: LossConfig = LossConfig()
    learner: LearnerConfig = LearnerConfig()
    engine: EngineConfig = EngineConfig()
    validation: ValidationConfig = ValidationConfig()


def config_keys(section: type[BaseModel] = RunConfig, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, _Section):
            yield from config_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def load_config(path: Path, overrides: Mapping[str, object]) -> RunConfig:
    """Paths in the file are relative to the file, and those in `overrides` (by dotted key) to the current folder."""
    values = {"out": f"runs/{path.stem}", **dict(_flatten(_read_toml(path)))}
    for key in ("out", "tasks.train", "tasks.validation", "model.name"):
        if isinstance(value := values.get(key), str):
            beside = path.parent / Path(value).expanduser()
            values[key] = str(beside) if key != "model.name" or beside.is_dir() else value
    values |= overrides
    if isinstance(name := values.get("model.name"), str) and name and Path(name).expanduser().is_dir():
        values["model.name"] = str(Path(name).expanduser().resolve())
    known = [key for key, _ in config_keys()]
    nested: dict[str, Any] = {"model": {}, "tasks": {}}
    for key, value in values.items():
        if key not in known:
            source = "the command line" if key in overrides else path
            raise SetupError(f"{source}: unknown config key {key!r}; {_suggest(key, known)}")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return RunConfig.model_validate(nested)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise SetupError(f"{path}: {key} is not set; add it, or pass --{key}") from None
        raise SetupError(f"config key {key} is {first['input']!r}: {first['msg']}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8; save it with that encoding") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _suggest(key: str, known: list[str]) -> str:
    key = key.lower()
    misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1] or name.startswith(f"{key}.")]
    close = misplaced or difflib.get_close_matches(key, known, 1)
    return f"did you mean {close[0]!r}?" if close else "`lego-rl train --help` lists the keys"
