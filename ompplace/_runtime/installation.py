"""Lists the shared libraries that a Python interpreter could load, without starting it."""

from __future__ import annotations

import os

from ompplace._elf import scan_record
from ompplace._runtime.program import absolute, resolved

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._runtime.program import Program

MAX_WALK = 200_000


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None


def _is_library(name: str) -> bool:
    return name.rstrip("0123456789.").endswith(".so")


def _quoted_paths(code: str) -> list[str]:
    words = code.replace('"', "'").split("'")
    return [word for word in words if word.startswith("/") and word.strip("/") and "\n" not in word]


def distribution_name(dist_info: str) -> str:
    """`scikit_learn-1.9.0.dist-info` is "scikit-learn 1.9.0"."""
    name, _, version = dist_info.removesuffix(".dist-info").partition("-")
    return f"{name.replace('_', '-')} {version}".strip()


class Installation:
    """An interpreter's packages.

    `installed` maps each library to its owner. `loose` ones only lie beside the script.
    `blind_spot` says why the lists may be incomplete.
    """

    def __init__(self, program: Program) -> None:
        self.installed: dict[str, str] = {}
        self.loose: dict[str, str] = {}
        self.blind_spot: str | None = None
        self.distributions: list[str] = []  # the paths of their .dist-info and .egg-info folders
        self._scanned: set[str] = set()
        self._budget = MAX_WALK
        environ = {} if "E" in program.flags or "I" in program.flags else program.environ
        prefixes, version, has_user_site = self._locate(program.path, environ.get("PYTHONHOME"))
        self.prefix = prefixes[0]
        sites = [folder for prefix in prefixes for folder in _site_folders(prefix, version)]
        if not sites:
            self.blind_spot = f"the packages of {program.path} could not be found"
        if has_user_site and not {"s", "I"} & {*program.flags} and not environ.get("PYTHONNOUSERSITE"):
            user_folder = program.environ.get("HOME") or os.path.expanduser("~")
            base = program.environ.get("PYTHONUSERBASE") or f"{user_folder}/.local"
            sites.append(f"{base}/lib/{version}/site-packages")
        for folder in sites:
            self._scan(folder, self.installed, is_site=True)
        for folder in filter(None, environ.get("PYTHONPATH", "").split(os.pathsep)):
            self._scan(absolute(folder), self.installed)
        for prefix in prefixes:
            self._scan_prefix(prefix, is_own=prefix == prefixes[0])
        for folder in program.folders:
            self._scan(
                folder, self.installed if folder.endswith("-packages") else self.loose, everything=False
            )

    @staticmethod
    def _locate(executable: str, python_home: str | None) -> tuple[list[str], str, bool]:
        """The prefixes in use, the name of their `lib/pythonX.Y`, and whether user site is on."""
        real = resolved(executable)
        base = (python_home or "").partition(os.pathsep)[0] or os.path.dirname(os.path.dirname(real))
        prefixes, open_to_system = [base], True
        for folder in (os.path.dirname(executable), os.path.dirname(os.path.dirname(executable))):
            config = _content(f"{folder}/pyvenv.cfg")
            if config is not None:
                pairs = (line.partition("=") for line in os.fsdecode(config).splitlines())
                settings = {key.strip().lower(): value.strip() for key, _, value in pairs}
                open_to_system = settings.get("include-system-site-packages", "true").lower() == "true"
                base = os.path.dirname(settings["home"]) if "home" in settings else base
                prefixes = [os.path.dirname(os.path.dirname(executable)), *([base] if open_to_system else [])]
                prefixes += filter(None, [settings.get("extends-environment")])  # uv's
                break
        version = os.path.basename(real)
        if not os.path.isdir(f"{prefixes[0]}/lib/{version}") or "." not in version:
            names = [name for name in _names(f"{prefixes[0]}/lib") if name.startswith(("python3.", "pypy3."))]
            version = max(names, key=lambda name: (len(name), name), default=version)
        return prefixes, version, open_to_system

    def _scan(
        self, folder: str, found: dict[str, str], is_site: bool = False, everything: bool = True
    ) -> None:
        """Scan one entry of sys.path: by RECORD where there is one, which is far quicker than a walk."""
        real = resolved(folder)
        if real in self._scanned:
            return
        self._scanned.add(real)
        # As with PYTHONPATH=. in a container. /usr and /tmp are no packages, and anyone may write to /tmp.
        everything = everything and real != "/"
        names = _names(folder)
        recorded = {"__pycache__"}
        for name in names:
            if name.endswith("-info"):
                self.distributions.append(f"{folder}/{name}")
            record = _content(f"{folder}/{name}/RECORD") if name.endswith(".dist-info") else None
            if record is not None:
                libraries, tops = scan_record(record)
                recorded |= tops
                owner = distribution_name(name)
                for library in libraries:
                    path = f"{folder}/{library}"
                    found[os.path.normpath(path) if ".." in library else path] = owner
        for name in names:
            if name in recorded and not name.endswith((".pth", ".py")):
                continue
            path = f"{folder}/{name}"
            if is_site and name.endswith((".pth", ".egg-link")):
                for line in os.fsdecode(_content(path) or b"").splitlines():
                    if line.startswith(("import ", "import\t")):
                        # `uv run --with` attaches the project's packages this way.
                        for added in (
                            _quoted_paths(line) if "addsitedir" in line or "sys.path" in line else ()
                        ):
                            self._scan(added, found, is_site="addsitedir" in line)
                    elif line.strip() and not line.startswith("#"):
                        self._scan(os.path.normpath(os.path.join(folder, line.rstrip())), found)
            elif is_site and name.endswith(".py") and "editable" in name:
                self._scan_import_hook(path, found)
            elif name in recorded:
                continue
            elif _is_library(name):
                found.setdefault(path, folder)
            elif name.endswith(".libs") or (
                name.isidentifier() and (everything or os.path.exists(f"{path}/__init__.py"))
            ):
                self._walk(path, name, found)

    def _scan_import_hook(self, path: str, found: dict[str, str]) -> None:
        """Editable installs by setuptools, meson-python and scikit-build-core quote their folders."""
        owner = os.path.basename(path).replace("editable", "").strip("_").partition("_finder")[0]
        for word in _quoted_paths(os.fsdecode(_content(path) or b"")):
            if _is_library(word):
                found.setdefault(word, f"{owner} (editable)")
            elif not word.endswith(".py"):
                self._walk(word, f"{owner} (editable)", found)

    def _walk(self, top: str, owner: str, found: dict[str, str]) -> None:
        folders = [top]
        while folders and self._budget > 0:
            folder = folders.pop()
            try:
                entries = list(os.scandir(folder))
            except OSError:
                continue
            self._budget -= len(entries)
            if self._budget <= 0:
                self.blind_spot = f"{top} has too many files to search (over {MAX_WALK:,})"
            if any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
                continue  # another installation, kept inside the project
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name[0] != "." and entry.name not in ("__pycache__", "node_modules"):
                        folders.append(entry.path)
                elif _is_library(entry.name):
                    found.setdefault(entry.path, owner)

    def _scan_prefix(self, prefix: str, is_own: bool) -> None:
        """conda keeps native libraries, and Intel its runtime, in `<prefix>/lib`."""
        is_conda = os.path.isdir(f"{prefix}/conda-meta")
        if not is_conda and not (is_own and os.path.exists(f"{prefix}/pyvenv.cfg")):
            return
        for name in _names(f"{prefix}/lib"):
            path = f"{prefix}/lib/{name}"
            if _is_library(name) and ("omp" in name or not os.path.islink(path)):
                self.installed.setdefault(path, "conda" if is_conda else "the environment")


def _site_folders(prefix: str, version: str) -> list[str]:
    tails = [f"lib/{version}/site-packages", f"lib64/{version}/site-packages"]
    if prefix == "/usr":  # where Debian and Fedora put them
        tails += ["lib/python3/dist-packages", f"local/lib/{version}/dist-packages"]
        tails += [f"local/{tail}" for tail in tails[:2]]
    return [f"{prefix}/{tail}" for tail in tails if os.path.isdir(f"{prefix}/{tail}")]
