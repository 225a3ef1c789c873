import pytest

from tests.gfx950.emulation import emulated


@pytest.fixture
def gpu():
    with emulated() as gpu:
        yield gpu


@pytest.fixture
def gpu_without_aiter():
    with emulated(aiter=False) as gpu:
        yield gpu
