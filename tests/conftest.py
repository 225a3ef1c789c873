import os
from pathlib import Path

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Fitted transforms stay out of the user's cache. Downloaded models stay where they are."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(caches / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def external_data():
    """Third-party files (other tools' checkpoints, WikiText-2), which are not in this project."""
    folder = os.environ.get("MXFP4_TEST_DATA")
    if not folder:
        pytest.skip("MXFP4_TEST_DATA does not name a folder of third-party test data")
    return Path(folder)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def notices(caplog):
    """What the package logs during the test, including what it has said once before."""
    from mxfp4_linear.notices import info_once, warn_once

    info_once.cache_clear()
    warn_once.cache_clear()
    caplog.set_level("INFO", logger="mxfp4_linear")
    return caplog
