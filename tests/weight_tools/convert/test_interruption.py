"""The destination is whole or plainly not, whatever happens."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoints import DOWN, contents, convert, rewrite, tensors_of, tiny_checkpoint
from weight_tools.checkpoint import destination, shards
from weight_tools.convert import Recipe

# Forks one conversion after another, and kills the nth just before its nth change to the disk.
KILLER = """
import itertools, os, signal, sys
from weight_tools.checkpoint import destination
from tests.checkpoints import convert

source, folder = sys.argv[1:]
convert(source, folder, dry_run=True)  # imports the model's code once
destination._SECONDS_BETWEEN_RECORDS = 0
for nth in itertools.count():
    if os.fork() == 0:
        steps = itertools.count()

        def kill(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (writes or event in ("os.rename", "os.remove", "os.rmdir")) and next(steps) == nth:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill)
        convert(source, f"{folder}/{nth}", max_shard_bytes=40_000)
        os._exit(0)
    if not os.WIFSIGNALED(status := os.wait()[1]):
        sys.exit(os.waitstatus_to_exitcode(status))
"""
FULL_DISK = """
import resource, sys
from tests.checkpoints import convert

resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
convert(*sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source")


def interrupt(source, dest, after=10):
    calls = itertools.count(1)

    def progress(stage, done, total):
        if next(calls) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, dest, progress=progress)
    assert [path.name for path in dest.iterdir()] == ["mxfp4-unfinished"]


def test_killed_at_every_step_and_resumed_gives_the_same_bytes(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", num_hidden_layers=1)
    before = contents(source)
    convert(source, tmp_path / "unbroken", max_shard_bytes=40_000)
    unbroken = contents(tmp_path / "unbroken")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-c", KILLER, source, tmp_path / "killed"], check=True, env=environment
    )
    attempts = list((tmp_path / "killed").iterdir())
    assert len(attempts) > 40
    for dest in attempts:
        if (dest / "config.json").exists():
            assert unbroken.items() <= contents(dest).items()
        convert(source, dest, max_shard_bytes=40_000)
        assert contents(dest) == unbroken
    assert contents(source) == before


def test_resuming_skips_finished_work_and_survives_a_torn_journal(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "unbroken")
    monkeypatch.setattr(destination, "_SECONDS_BETWEEN_RECORDS", 0)
    interrupt(source, dest := tmp_path / "dest", after=15)
    with (dest / "mxfp4-unfinished" / "journal").open("a") as journal:
        journal.write('{"model.lay')
    written, write = [], shards.Shard.write
    monkeypatch.setattr(shards.Shard, "write", lambda *a: written.append(a[2].name) or write(*a))
    convert(source, dest)
    assert len(written) == 21 - 15
    assert contents(dest) == contents(tmp_path / "unbroken")


def test_a_full_disk_says_how_to_resume(source, tmp_path):
    command = [sys.executable, "-B", "-c", FULL_DISK, source, dest := tmp_path / "dest"]
    failure = subprocess.run(command, capture_output=True, text=True).stderr
    assert "free some space, then run the same command" in failure
    assert not (dest / "config.json").exists()
    convert(source, dest)
    convert(source, tmp_path / "unbroken")
    assert contents(dest) == contents(tmp_path / "unbroken")


def change_last_weight(source):
    tensors = tensors_of(source)
    tensors[f"{DOWN}.weight"][-1, -1] += 1
    rewrite(source, tensors)


def test_other_options_or_a_changed_source_are_refused_and_the_work_is_kept(source, tmp_path):
    interrupt(source, dest := tmp_path / "dest")
    unfinished = contents(dest)
    with pytest.raises(ValueError, match="a different rule"):
        convert(source, dest, Recipe(rule="floor"))
    change_last_weight(source)
    with pytest.raises(ValueError, match="a different source"):
        convert(source, dest)
    assert contents(dest) == unfinished


def test_a_finished_folder_is_never_written_again(source, tmp_path):
    report = convert(source, dest := tmp_path / "dest")
    finished = contents(dest)
    assert convert(source, dest) == report
    with pytest.raises(ValueError, match="not empty"):
        convert(source, dest, Recipe(rule="floor"))
    change_last_weight(source)
    with pytest.raises(ValueError, match="not empty"):
        convert(source, dest)
    assert contents(dest) == finished


def test_two_conversions_cannot_share_a_folder(source, tmp_path):
    def meanwhile(stage, done, total):
        with pytest.raises(OSError, match="another process is writing"):
            convert(source, tmp_path / "dest")

    convert(source, tmp_path / "dest", progress=meanwhile)
    assert (tmp_path / "dest" / "config.json").exists()


@pytest.mark.parametrize(
    ("dest", "message"),
    [
        ("source", "inside the source"),
        ("source/sub", "inside the source"),
        ("link/sub", "inside the source"),
        ("mine", "not empty"),
        ("mine/notes.txt", "is a file"),
        ("mine/notes.txt/dest", "cannot write to"),
    ],
)
def test_folders_that_are_not_ours_are_left_alone(source, tmp_path, dest, message):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises((ValueError, OSError), match=message):
        convert(source, tmp_path / dest)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_empty_folder_is_fine(source, tmp_path):
    (tmp_path / "dest").mkdir()
    assert len(convert(source, tmp_path / "dest").layers) == 14


def test_new_permissions_on_the_source_do_not_cost_the_work(source, tmp_path, monkeypatch):
    convert(source, tmp_path / "unbroken")
    monkeypatch.setattr(destination, "_SECONDS_BETWEEN_RECORDS", 0)
    interrupt(source, dest := tmp_path / "dest", after=15)
    (source / "model.safetensors").chmod(0o444)
    written, write = [], shards.Shard.write
    monkeypatch.setattr(shards.Shard, "write", lambda *a: written.append(a[2].name) or write(*a))
    convert(source, dest)
    assert len(written) == 21 - 15 and contents(dest) == contents(tmp_path / "unbroken")


def test_an_edit_whose_time_was_set_back_is_noticed(source, tmp_path):
    interrupt(source, dest := tmp_path / "dest")
    path, embedding = source / "model.safetensors", tensors_of(source)["model.embed_tokens.weight"]
    before, last_row = path.stat(), embedding[-1].view(torch.uint8).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(last_row, last_row[::-1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match="a different source"):
        convert(source, dest)


def test_a_source_that_is_replaced_midway_is_refused(source, tmp_path):
    def replace(stage, done, total):
        save_file(tensors_of(source), tmp_path / "new", {"format": "pt", "step": "1" * 40})
        (tmp_path / "new").replace(source / "model.safetensors")

    with pytest.raises(ValueError, match="changed while it was in use"):
        convert(source, tmp_path / "dest", progress=replace)
    assert not (tmp_path / "dest").exists()


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json"])
def test_a_finished_folder_that_lost_a_file_is_not_called_done(source, tmp_path, lost):
    convert(source, dest := tmp_path / "dest")
    (dest / lost).unlink()
    with pytest.raises(ValueError, match="is damaged now"):
        convert(source, dest)


def test_a_conversion_that_finishes_while_another_looks_is_kept(source, tmp_path, monkeypatch):
    dest, claim, finished = tmp_path / "dest", destination.Destination.claim, {}

    def claim_late(self, request):
        monkeypatch.undo()
        convert(source, dest)
        finished.update(contents(dest))
        return claim(self, request)

    monkeypatch.setattr(destination.Destination, "claim", claim_late)
    with pytest.raises(ValueError, match="already holds a checkpoint"):
        convert(source, dest, Recipe(rule="ceil"))
    assert contents(dest) == finished
