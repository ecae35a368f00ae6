"""Reads the numbers of ranks from vLLM's command line."""

from collections.abc import Sequence

from ompplace._engines.plans import Deployment

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-n": "--nnodes",
}
_LONG = (*_SHORT.values(), "--config", "--device-ids", "--kv-transfer-config")


def flags_in(words: Sequence[str]) -> dict[str, str]:
    """vLLM takes underscores for dashes, and any prefix that is unique."""
    found = {}
    for word, following in zip(words, [*words, ""][1:], strict=True):
        flag, equals, value = word.partition("=")
        flag = _SHORT.get(flag, flag.replace("_", "-").partition(".")[0])
        names = [flag] if flag in _LONG else [name for name in _LONG if name.startswith(flag) and flag[8:]]
        if len(names) == 1:
            found[names[0]] = value if equals else following
    return found


def read_deployment(words: Sequence[str]) -> Deployment | None:
    """None if the words do not tell how many ranks this host will have."""
    flags = flags_in(words)
    if "--config" in flags or flags.get("--nnodes", "1") != "1":
        return None
    try:
        tensor, pipeline, context, data = (int(flags.get(_SHORT[each], 1)) for each in [*_SHORT][:4])
        engines = int(flags.get(_SHORT["-dpl"], 1 if _SHORT["-dpn"] in flags else data))
        nodes = tuple(int(word) for word in flags.get("--device-ids", "").split(",") if word)
    except ValueError:
        return None
    size = tensor * pipeline * context
    if min(tensor, pipeline, context, engines) < 1 or size * engines > 65536:
        return None
    return Deployment(size=size, engines=engines, nodes=nodes, transfers_kv="--kv-transfer-config" in flags)


def engines_behind_ports(words: Sequence[str]) -> int | None:
    """In this mode each engine is started as a server of its own, and its configuration omits the others."""
    deployment = read_deployment(words)
    return deployment.engines if deployment and _SHORT["-dpm"] in flags_in(words) else None
