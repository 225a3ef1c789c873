"""The files of a checkpoint, in a folder or on the Hugging Face Hub."""

import fnmatch
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from weight_tools.checkpoint.tensors import (
    StoredFile,
    StoredTensor,
    describe_tensors,
    read_header,
    refuse_lfs_pointer,
)

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODULES = "modules.json"  # sentence-transformers' list of pooling and projection folders
_MODELOPT, _ADAPTER = "hf_quant_config.json", "adapter_config.json"
REPORT = "mxfp4_report.json"
# The index of a model with a trillion parameters takes about 15 MiB.
MAX_JSON_BYTES, MAX_CONFIG_BYTES = 128 << 20, 16 << 20
_MAX_DEPTH = 32

_SMALL_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.model.v?", "*.tiktoken", "*.spm", "*.py"),
    *("*.md", "LICENSE*", "NOTICE*"),
)
_ABOUT_WEIGHTS = (CONFIG, REPORT, "*.index.json", "*quant*_config.json", ".*")
_OTHER_WEIGHTS = (".bin", ".gguf", ".pt", ".pth", ".ckpt", ".h5", ".onnx")

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder")

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class OnHub(os.PathLike[str]):
    """A model's name with some of `HUB_OPTIONS`. It is a `Location`."""

    name: str
    options: Mapping[str, Any] = field(repr=False)  # may hold a token

    @classmethod
    def of(cls, model: Location, **options: Any) -> Location:
        given = {key: value for key, value in options.items() if value is not None}
        return cls(os.fspath(model), given) if given else model

    def __fspath__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Files:
    folder: Path
    config: dict[str, Any]
    tensors: dict[str, StoredTensor]
    # The files, in order, of each tensor that has older copies than the one that the index names.
    superseded: Mapping[str, list[StoredFile]] = field(default_factory=dict)
    quantization: dict[str, Any] | None = None  # from its own file

    @property
    def shards(self) -> list[StoredFile]:
        return list(dict.fromkeys(tensor.file for tensor in self.tensors.values()))

    def companions(self) -> list[Path]:
        """The tokenizer, chat templates, licence and other files that go with the weights."""
        found = [*self.folder.iterdir(), *self.folder.glob("additional_chat_templates/*")]
        paths = [p for p in found if _fits(p, _SMALL_FILES) and not _fits(p, _ABOUT_WEIGHTS)]
        paths = sorted(path for path in paths if path.is_file())
        for path in paths:
            refuse_lfs_pointer(path)
        return list(dict.fromkeys([*paths, *module_files(self.folder)]))


def open_files(model: Location, weights: bool = True) -> Files:
    """Find and validate a checkpoint. Without `weights`, the Hub is only asked for headers."""
    name = os.fspath(model)
    local = Path(name).expanduser()
    if local.is_file():
        raise ValueError(f"{name} is a file: name the folder with {CONFIG} and the safetensors")
    on_hub, hub = not (name and local.is_dir()), dict(getattr(model, "options", {}))
    if not on_hub and hub.get("revision", "main") != "main":
        raise ValueError(f"{name} is a folder, and only a model on the Hub has revisions")
    inner = PurePosixPath(hub.pop("subfolder", ""))
    root = _download(name, [str(inner / each) for each in _SMALL_FILES], hub) if on_hub else local
    folder, hub = root / inner, hub | {"revision": root.name}  # the commit, should the name move
    if (folder / _ADAPTER).is_file() and not (folder / CONFIG).is_file():
        raise ValueError(
            f"{name} is an adapter, not a whole model: merge it into its base model first, with "
            "PEFT's merge_and_unload, or load it on top of the quantized base"
        )
    weight_map = read_index(folder)
    shards = sorted(set(weight_map.values())) or [SINGLE_FILE]
    absent = [shard for shard in shards if not (folder / shard).exists()]
    if on_hub and weights and (wanted := absent + [f"{m}/*" for m in _module_folders(folder)]):
        _download(name, [str(inner / each) for each in wanted], hub, are_weights=True)
    if on_hub and not weights and absent:
        headers = _remote_headers(name, folder, hub)
    elif not weight_map and not (folder / SINGLE_FILE).exists():
        raise _no_weights(name, folder)
    else:
        headers = {shard: read_header(folder / shard) for shard in shards}
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(f"{name} has no {CONFIG}: it is not a transformers checkpoint")
    return gather(folder, read_json(folder / CONFIG, MAX_CONFIG_BYTES), headers, weight_map)


def gather(
    folder: Path,
    config: dict[str, Any],
    headers: Mapping[str, Mapping[str, StoredTensor]],
    weight_map: Mapping[str, str],
) -> Files:
    """A checkpoint from its shards' `headers`. The index's `weight_map` decides between copies."""
    tensors: dict[str, StoredTensor] = {}
    repeated: dict[str, list[StoredFile]] = {}
    for header in headers.values():
        for key in header.keys() & tensors.keys():
            repeated.setdefault(key, [tensors[key].file]).append(header[key].file)
        tensors |= header
    for key, shard in weight_map.items():
        if key not in headers.get(shard, ()):
            raise ValueError(
                f"{INDEX} places {key} in {shard}, which lacks it: download both again"
            )
        tensors[key] = headers[shard][key]
    if undecided := repeated.keys() - weight_map.keys():
        raise ValueError(f"{min(undecided)} is in several shards, and no index says which counts")
    side = folder / _MODELOPT
    quantization = read_json(side, MAX_CONFIG_BYTES) if side.is_file() else None
    return Files(folder, config, tensors, repeated, quantization)


def module_files(folder: Path) -> list[Path]:
    """An embedding model's list of modules, and all in their folders."""
    found = [path for name in _module_folders(folder) for path in (folder / name).rglob("[!.]*")]
    return [path for path in (folder / MODULES, *sorted(found)) if path.is_file()]


def _module_folders(folder: Path) -> list[str]:
    path = folder / MODULES
    modules = _parse(path, MAX_CONFIG_BYTES) if path.is_file() else []
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise ValueError(f"{path} must hold a JSON list of modules")
    names = [str(module.get("path") or "") for module in modules]
    for name in names:
        _require_inside(path, name)
    return [name for name in names if PurePosixPath(name).parts]


def require_at_most(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")


def _parse(path: Path, max_bytes: int) -> Any:
    require_at_most(path, max_bytes)
    refuse_lfs_pointer(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    content = _parse(path, max_bytes)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [node for each in members for node in each if isinstance(node, dict | list)]
    if level:
        raise ValueError(f"{path} is nested deeper than the limit of {_MAX_DEPTH} levels")
    return content


def _fits(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path.name, pattern) for pattern in patterns)


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing if the weights are in one."""
    path = folder / INDEX
    if not path.exists():
        return {}
    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{path} has no weight_map of tensor names to files")
    for key, shard in weight_map.items():
        if not isinstance(shard, str) or "\0" in shard:
            raise ValueError(f"{path} gives no file name for {key}")
        _require_inside(path, shard)
    return weight_map


def _require_inside(listing: Path, name: str) -> None:
    # Judged by spelling, since the Hub's cache links every file to outside its folder.
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise ValueError(
            f"{listing} names {name}, which is outside the checkpoint's folder: "
            "get the checkpoint from a source that you trust"
        )


def _no_weights(name: str, folder: Path) -> OSError:
    suffixes = {path.suffix for path in folder.iterdir()}
    if ".safetensors" in suffixes:
        return FileNotFoundError(f"{name} has neither {SINGLE_FILE} nor {INDEX}: restore the index")
    others = " and ".join(sorted(suffixes.intersection(_OTHER_WEIGHTS)))
    found = f"only {others} weights" if others else "no safetensors weights"
    return FileNotFoundError(
        f"{name} has {found}, and only safetensors are read: use the model's safetensors "
        "release, or load it in transformers and call save_pretrained"
    )


def _download(
    name: str, patterns: list[str], hub: Mapping[str, Any], are_weights: bool = False
) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    try:
        bar = tqdm if are_weights else Hidden  # only weights take long enough to need one
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bar, **hub))
    except (OSError, ValueError) as error:
        if are_weights:
            raise OSError(f"could not download the weights of {name}: {error}") from error
        cause = str(error).strip().partition("\n")[0]
        what = f"its revision {hub['revision']!r}" if "revision" in hub else "it"
        raise FileNotFoundError(
            f"model {name!r} not found: it is no folder, and the Hugging Face Hub did not provide "
            f"{what}. Check the spelling, the network and, if it is gated, `hf auth login`. "
            f"({cause})"
        ) from error


def _remote_headers(
    name: str, folder: Path, hub: Mapping[str, Any]
) -> dict[str, dict[str, StoredTensor]]:
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    try:
        found = get_safetensors_metadata(name, revision=hub["revision"], token=hub.get("token"))
    except NotASafetensorsRepoError:
        raise _no_weights(name, folder) from None
    except Exception as error:  # the Hub's client passes on its HTTP library's errors
        raise OSError(f"could not read the headers of {name} from the Hub: {error}") from error
    return {
        shard: describe_tensors(
            {key: asdict(info) for key, info in file.tensors.items()}, StoredFile(folder / shard), 0
        )
        for shard, file in found.files_metadata.items()
    }
