"""Chooses a model's chat format. It downloads tokenizer files only, never weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lego_proxy.errors import FormatError
from lego_proxy.formats.base import ChatFormat


def load_format(model: str, renderer: str = "auto", options: Mapping[str, Any] | None = None) -> ChatFormat:
    """The chat format of a model on the Hugging Face Hub or in a local folder.

    `renderer` is "auto", "template" for the model's own Jinja template, or a family that `renderers` knows, such as
    "qwen3.5". `options` are the template's switches, such as `{"enable_thinking": False}`.
    """
    from lego_proxy.formats import families
    from lego_proxy.formats.template import TemplateFormat
    from lego_proxy.formats.vocabulary import Vocabulary

    model, options = str(model), dict(options or {})
    tokenizer = families.load_tokenizer(model)
    vocabulary = Vocabulary(tokenizer)
    stop_token_ids = _end_of_sequence_ids(model, vocabulary.eos_token_id)
    if renderer != "template" and (family := families.choose(renderer, tokenizer, vocabulary, options)):
        return families.FamilyFormat(family, vocabulary, stop_token_ids)
    if not tokenizer.chat_template:
        raise FormatError(f"{model} has no chat template; use its instruct variant, or name a renderer.")
    chat_format = TemplateFormat(tokenizer, vocabulary, stop_token_ids, options)
    if not chat_format.stop_token_ids:
        raise FormatError(f"{model} has no token that ends a reply; set eos_token in its tokenizer_config.json.")
    return chat_format


def _end_of_sequence_ids(model: str, tokenizer_eos: int | None) -> list[int]:
    from transformers.utils.hub import cached_file

    try:
        path = cached_file(model, "generation_config.json")
    except OSError:
        path = None  # the file is optional
    try:
        listed = json.loads(Path(path).read_bytes()).get("eos_token_id") if path else None
    except (ValueError, AttributeError) as error:
        raise FormatError(f"{path} is not a JSON object; fix or remove it.") from error
    ids = [tokenizer_eos, *(listed if isinstance(listed, list) else [listed])]
    return [token for token in ids if isinstance(token, int)]
