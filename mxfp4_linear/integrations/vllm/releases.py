"""Which releases of vLLM the method runs on."""

from packaging.version import InvalidVersion, Version

from mxfp4_linear.integrations.serving import NAME

OLDEST, NEWEST_TESTED = (0, 22), (0, 36)


def judge(version: str) -> str | None:
    """Refuses a release that is too old. Returns a notice for one that was not tested."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        parsed = Version("0")
    release = parsed.major, parsed.minor
    tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)
    # A build from a clone without tags calls itself 0.1.dev, or just dev.
    is_unknown = release == (0, 0) or (release == (0, 1) and parsed.is_devrelease)
    if release < OLDEST and not is_unknown:
        raise ValueError(f"--quantization {NAME} needs vLLM {tested} or newer, not {version}")
    # A nightly carries the number of the release before it, with the next patch level.
    is_newer = release > NEWEST_TESTED or (release == NEWEST_TESTED and parsed.is_devrelease)
    if is_unknown or is_newer:
        return f"{NAME} was tested with vLLM {tested}; this is {version}, which is run untested"
    return None
