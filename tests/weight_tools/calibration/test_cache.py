import multiprocessing
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from weight_tools.calibration import cached_transforms, digests


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_PIECE", 4096)
    monkeypatch.setattr(digests, "_READ", 1024)
    monkeypatch.setattr(digests, "_SETTLING_NS", 20 * 10**6)
    (tmp_path / "shard").write_bytes(bytes(10_000))
    time.sleep(0.03)
    return tmp_path / "shard"


def ask(shard, recipe=None, during=lambda: None):
    """The transforms, whether they were fitted, and the notices."""
    fits, notices = [], []

    def fit():
        fits.append(during())
        shared = torch.randn(2, 32, 32).bfloat16()
        return {"q": shared, "k": shared, "o": -shared}

    return cached_transforms([shard], recipe or {}, fit, notices.append), bool(fits), notices


def test_a_hit_gives_the_same_shared_tensors_and_reads_no_weight(shard, monkeypatch):
    first, fitted, _ = ask(shard)
    monkeypatch.delattr(digests, "_piece_digest")
    second, again, notices = ask(shard)
    assert (fitted, again, notices) == (True, False, [])
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert second["q"] is second["k"]


def test_the_key_is_the_content_and_the_recipe(shard, tmp_path):
    ask(shard, {"layers": ["q"]})
    assert not ask(Path(shutil.copy(shard, tmp_path / "copy")), {"layers": ["q"]})[1]
    assert ask(shard, {"layers": ["k"]})[1]


@pytest.mark.parametrize("place", [0, 4095, 4096, 9999])
def test_one_changed_byte_misses_though_size_and_date_are_kept(shard, place):
    ask(shard)
    before = shard.stat()
    with shard.open("r+b") as file:
        file.seek(place)
        file.write(b"\1")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(shard)[1]


def test_a_second_write_within_one_tick_of_the_clock_misses(shard, monkeypatch):
    frozen = [1, 10_000, time.time_ns(), time.time_ns()]
    monkeypatch.setattr(digests, "_SETTLING_NS", 10**11)
    monkeypatch.setattr(digests, "file_state", lambda path: frozen)
    ask(shard)
    shard.write_bytes(b"\1" * 10_000)
    assert ask(shard)[1]


def test_a_source_that_changes_during_the_fit_leaves_no_entry(shard):
    with pytest.raises(ValueError, match="changed while"):
        ask(shard, during=lambda: shard.write_bytes(b"other"))
    shard.write_bytes(bytes(10_000))
    assert ask(shard)[1]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-2] + b"\1\1"])
def test_a_damaged_entry_is_fitted_again(shard, tmp_path, damage):
    ask(shard)
    [entry] = (p for p in tmp_path.glob("cache/*/*/*") if p.is_file() and not p.suffix)
    entry.write_bytes(damage(entry.read_bytes()))
    _, fitted, [notice] = ask(shard)
    assert fitted and "damaged" in notice and not ask(shard)[1]


def test_of_processes_that_start_together_one_fits_even_after_one_is_killed(shard, tmp_path):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        (tmp_path / f"fitted-{os.getpid()}").touch()
        time.sleep(0.3)

    def start(during):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=ask, args=(shard, None, during))
        process.start()
        return process

    start(die).join()
    processes = [start(work) for _ in range(3)]
    for process in processes:
        process.join(30)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("fitted-*"))) == 1


@pytest.mark.parametrize("has_home", [True, False])
def test_with_no_usable_folder_it_fits_and_says_why(shard, monkeypatch, has_home):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setenv("XDG_CACHE_HOME", str(shard) if has_home else "")
    monkeypatch.setattr(Path, "home", no_home)
    transforms, fitted, [notice] = ask(shard)
    assert fitted and len(transforms) == 3 and "XDG_CACHE_HOME" in notice


def test_an_error_of_the_fit_is_not_taken_for_the_caches(shard):
    calls = []
    with pytest.raises(FileNotFoundError):
        ask(shard, during=lambda: calls.append(1) or shard.with_name("absent").read_bytes())
    assert calls == [1]
