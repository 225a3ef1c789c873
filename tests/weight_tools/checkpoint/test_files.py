"""Checkpoints as they really arrive. Each goes through a whole conversion."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import save_file

from mxfp4_linear.integrations.transformers.mapping import open_map
from tests.checkpoints import (
    DOWN,
    contents,
    convert,
    rewrite,
    save,
    tensors_of,
    tiny_checkpoint,
    tiny_model,
)
from weight_tools.checkpoint import files

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture
def sharded(tmp_path):
    return save(tiny_model(), tmp_path / "my source", max_shard_size="60kB")


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def point_index_at(folder, name):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = name
    (folder / INDEX).write_text(json.dumps(index))


def leave_only(folder, name):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / name).write_bytes(b"weights")


DAMAGE = {
    "00002.*truncated": lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-1]),
    "00002.*damaged": lambda f: shard(f).write_bytes(b""),
    "00002.*missing": lambda f: shard(f).unlink(),
    "00002.*Git LFS pointer": lambda f: shard(f).write_text(POINTER),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(POINTER),
    r"\.\./other.safetensors, which is outside": lambda f: point_index_at(
        f, "../other.safetensors"
    ),
    "00002.*outside": lambda f: point_index_at(f, str(shard(f))),
    "lm_head.weight.*lacks it": lambda f: point_index_at(f, shard(f).name),
    r"only \.bin weights": lambda f: leave_only(f, "pytorch_model.bin"),
    r"only \.gguf weights": lambda f: leave_only(f, "q4.gguf"),
    "restore the index": lambda f: (f / INDEX).unlink(),
    "no weight_map": lambda f: (f / INDEX).write_text("{}"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("[" * 100_000),
    "nested deeper": lambda f: rewrite(f, deep=json.loads("[" * 600 + "]" * 600)),
    "must hold a JSON object": lambda f: (f / "config.json").write_text("[]"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_source_is_named_and_nothing_is_written(sharded, tmp_path, message):
    DAMAGE[message](sharded)
    with pytest.raises((ValueError, OSError), match=message):
        convert(sharded, tmp_path / "dest")
    assert not (tmp_path / "dest").exists()


def test_an_oversized_config_is_refused_unread(sharded):
    with (sharded / "config.json").open("r+b") as file:
        file.truncate(1 << 40)
    with pytest.raises(ValueError, match="larger than the limit of 16 MiB"):
        files.open_files(sharded)


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such model' not found"):
        files.open_files(tmp_path / "no such model")


def add_stray(folder):
    save_file({f"{DOWN}.weight": torch.ones(3)}, folder / "consolidated.safetensors")


def link_like_the_hub(folder):
    repository = folder.with_name("cache") / "models--owner--name"
    (snapshot := repository / "snapshots" / "0a1b").mkdir(parents=True)
    for path in shutil.move(folder, repository / "blobs").iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    folder.symlink_to(snapshot)


def save_like_notepad(encoding):
    def resave(folder):
        for path in folder / "config.json", folder / INDEX:
            path.write_text(path.read_text(), encoding=encoding, newline="\r\n")

    return resave


@pytest.mark.parametrize(
    "change",
    [add_stray, link_like_the_hub, save_like_notepad("utf-8-sig"), save_like_notepad("utf-16")],
)
def test_harmless_differences_give_the_same_result(sharded, tmp_path, change):
    convert(sharded, tmp_path / "clean")
    change(sharded)
    convert(sharded, tmp_path / "with space")
    assert contents(tmp_path / "with space") == contents(tmp_path / "clean")
    assert not any(path.is_symlink() for path in (tmp_path / "with space").iterdir())


def test_a_shard_that_shrinks_after_opening_is_noticed(sharded):
    tensors = files.open_files(sharded).tensors.values()
    shard(sharded).write_bytes(b"")
    with pytest.raises(ValueError, match="changed while it was in use"):
        [tensor.read() for tensor in tensors]


def test_odd_headers_give_a_checkpoint_or_a_plain_error(tmp_path):
    convert(tiny_checkpoint(tmp_path / "source", "qwen3_moe"), folder := tmp_path / "mxfp4")
    clean, generator, refused = tensors_of(folder), random.Random(0), 0
    dtypes = torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int32
    for _ in range(80):
        name = generator.choice(sorted(clean))
        name = generator.choice([name, name, "model.layers.0.mlp.experts.gate_up_proj"])
        shape = generator.choices([0, 1, 2, 32, 64], k=generator.randrange(4))
        rewrite(folder, clean | {name: torch.zeros(shape).to(generator.choice(dtypes))})
        try:
            matrices = [entry.matrix for entry in open_map(folder).entries.values()]
        except ValueError as error:
            assert name.rpartition(".")[0].removesuffix(".experts") in str(error)
            refused += 1
        else:
            assert all(matrix.read().shape == (matrix.n, matrix.k) for matrix in matrices)
    assert 20 < refused <= 80
