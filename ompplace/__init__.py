"""Give each OpenMP worker its own cores, in every runtime and import order, and prove it.

Start with `OMPProcessManager` to start workers, `place` for a running process, or `check` for a slow one.
Importing this package changes nothing and loads nothing: each name is imported on first use.
"""

__version__ = "0.3.0"

TYPE_CHECKING = False  # importing typing would cost more than the rest of a launch
if TYPE_CHECKING:
    from ompplace._check.report import Finding, Repair, Report
    from ompplace._cpuset import CpuSet
    from ompplace._devices import Device
    from ompplace._errors import Error, PlacementWarning, PlanError, PreloadError, TopologyError
    from ompplace._inspection import check, fix
    from ompplace._launchers import Launcher
    from ompplace._manager import OMPProcessManager
    from ompplace._mask import parse_mask
    from ompplace._place import place
    from ompplace._plan import Placement, Plan
    from ompplace._planning.planner import create_omp_places
    from ompplace._situation.claims import Claim, claim
    from ompplace._situation.launchers import detect_launcher
    from ompplace._topology import Node, Topology

_MODULES = {
    "_check.report": ("Finding", "Repair", "Report"),
    "_cpuset": ("CpuSet",),
    "_devices": ("Device",),
    "_errors": ("Error", "PlacementWarning", "PlanError", "PreloadError", "TopologyError"),
    "_inspection": ("check", "fix"),
    "_launchers": ("Launcher",),
    "_manager": ("OMPProcessManager",),
    "_mask": ("parse_mask",),
    "_place": ("place",),
    "_plan": ("Placement", "Plan"),
    "_planning.planner": ("create_omp_places",),
    "_situation.claims": ("Claim", "claim"),
    "_situation.launchers": ("detect_launcher",),
    "_topology": ("Node", "Topology"),
}

__all__ = [
    "Claim",
    "CpuSet",
    "Device",
    "Error",
    "Finding",
    "Launcher",
    "Node",
    "OMPProcessManager",
    "Placement",
    "PlacementWarning",
    "Plan",
    "PlanError",
    "PreloadError",
    "Repair",
    "Report",
    "Topology",
    "TopologyError",
    "check",
    "claim",
    "create_omp_places",
    "detect_launcher",
    "fix",
    "parse_mask",
    "place",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        module = next((module for module, names in _MODULES.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module 'ompplace' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(f"ompplace.{module}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
