import importlib.util
from contextlib import ExitStack

import pytest

from tests.integrations.vllm.host import Host


@pytest.fixture(scope="session", autouse=True)
def needs_vllm():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; scripts/test installs it")


@pytest.fixture
def new_host(tmp_path_factory):
    with ExitStack() as hosts:
        yield lambda *device, **environment: hosts.enter_context(
            Host(tmp_path_factory.mktemp("host") / "vllm.log", *device, **environment)
        )


@pytest.fixture
def host(new_host):
    return new_host()
