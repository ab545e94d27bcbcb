"""What the harnesses that are built on LiteLLM have in common."""

ENV = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
"""Or it downloads a price list, and reads the repository's `.env`."""


def needs(python: str) -> dict[str, list[str]]:
    """Its compiled dependencies are what an old image fails on."""
    return {"glibc 2.28 or later": [python, "-I", "-c", "import pydantic_core, tiktoken, tokenizers"]}
