"""The servers that have an adapter: what messages call them, and which releases will do."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from mxfp4_linear.integrations.serving import NAME


@dataclass(frozen=True)
class Server:
    name: str
    options_flag: str  # its argument that carries our options
    oldest: tuple[int, int]
    newest_tested: tuple[int, int]
    # Architectures, by how their names begin, whose code hands linear layers' weights to kernels
    # of its own. Any other that does so is stopped when it first tries.
    weight_readers: tuple[str, ...]

    def judge(self, version: str) -> str | None:
        """Refuses a release that is too old. Returns a notice for one that was not tested."""
        try:
            parsed = Version(version)
        except InvalidVersion:
            parsed = Version("0")
        release, newest = (parsed.major, parsed.minor), self.newest_tested
        ends = ("{}.{}".format(*end) for end in sorted({self.oldest, newest}))
        tested = f"{self.name} {' to '.join(ends)}"
        # A build from a clone without tags calls itself 0.1.dev, or just dev.
        is_unknown = release == (0, 0) or (release == (0, 1) and parsed.is_devrelease)
        if release < self.oldest and not is_unknown:
            raise ValueError(f"--quantization {NAME} needs {tested} or newer, not {version}")
        # A nightly carries the number of the release before it, with the next patch level.
        if is_unknown or release > newest or (release == newest and parsed.is_devrelease):
            return f"{NAME} was tested with {tested}; this is {version}, which is run untested"
        return None


_READERS = ("DeepseekV4", "KimiK3", "MiniMaxM3", "MuseSpark", "DFlash", "DSpark")
VLLM = Server(
    "vLLM",
    "--additional-config",
    oldest=(0, 22),
    newest_tested=(0, 36),
    weight_readers=(*_READERS, "Inkling2", "MistralLarge4", "Zaya"),
)
SGLANG = Server(
    "SGLang",
    "--json-model-override-args",
    oldest=(1, 0),
    newest_tested=(1, 0),
    weight_readers=(*_READERS, "Inkling", "Ernie5_5", "Afmoe", "DeepseekForCausalLM", "XverseMoe"),
)
