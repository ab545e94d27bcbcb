import pytest
from proxy_kit import QWEN_TOKENS, SMOLLM, save_model

from lego_proxy import load_format


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def smollm():
    return load_format(SMOLLM)


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen"), QWEN_TOKENS, "<|im_end|>")


@pytest.fixture(scope="session")
def qwen(qwen_folder):
    return load_format(qwen_folder, "qwen3.5")
