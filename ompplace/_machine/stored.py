"""Reads a machine from a folder, an archive or a capture."""

import json
import os

from ompplace._errors import TopologyError
from ompplace._machine.devices import read_devices
from ompplace._machine.sysfs import CPU, read_tree
from ompplace._topology import Topology
from ompplace._tree import Folder, Tree

FORMAT = 1
MANIFEST = "ompplace-capture.json"  # has the facts that no kernel file holds


def open_tree(root: str | os.PathLike[str]) -> Tree:
    path = os.fsdecode(root)
    if not os.path.isdir(path):
        from ompplace._machine.archive import read_archive

        archive = read_archive(path)
        archive.top = _top(archive)
        return archive
    return Folder(os.path.abspath(os.path.join(path, _top(Folder(path)))))


def _top(tree: Tree) -> str:
    """The folder that holds sys/. Packing and unpacking put it some levels down."""
    top = ""
    for _ in range(8):
        names = [name for name in tree.names(top) or () if not name.startswith((".", "__MACOSX"))]
        if "sys" in names:
            return top
        folders = {path: inside for name in names if (inside := tree.names(path := os.path.join(top, name)))}
        candidates = [path for path, inside in folders.items() if "sys" in inside] or list(folders)
        if len(candidates) != 1:
            break
        top = candidates[0]
    return ""


def replay(tree: Tree, source: str | os.PathLike[str]) -> Topology:
    """Read a machine whose limits are in its own files."""
    topology = read_tree(tree, None, None)
    if topology is None:
        raise TopologyError(
            f"{os.fsdecode(source)!r} is not a machine: it has no CPUs under {CPU}; "
            "give the folder that holds sys/, or an archive from `ompplace capture`"
        )
    if tree.text(MANIFEST):
        topology = _with_manifest(topology, tree, os.fsdecode(source))
    return topology._replace(device_source=tree.root if isinstance(tree, Folder) else read_devices(tree))


def _with_manifest(topology: Topology, tree: Tree, source: str) -> Topology:
    try:
        manifest = json.loads(tree.text(MANIFEST))
        version = manifest["format"]
        if version == FORMAT:
            return topology._replace(
                has_memory_policy=bool(manifest["has_memory_policy"]),
                warnings=tuple(str(warning) for warning in manifest["warnings"]),
            )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise TopologyError(f"{MANIFEST} in {source!r} is damaged; capture the machine again") from None
    raise TopologyError(
        f"{source!r} is a capture of format {version!r}, and this ompplace reads format {FORMAT}; upgrade it"
    )
