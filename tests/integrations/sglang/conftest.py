import importlib.util
from functools import partial

import pytest

from tests.integrations.sglang import host

# scripts/test-sglang installs it, in an environment of its own.
collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["test_*.py"]


@pytest.fixture
def serve(tmp_path_factory):
    return partial(host.serve, tmp_path_factory.mktemp("host") / "sglang.log")
