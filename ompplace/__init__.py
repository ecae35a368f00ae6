"""Give each OpenMP worker its own cores, in every runtime and import order, and prove it.

Importing this package changes nothing and loads nothing: each name is imported on first use.
"""

__version__ = "0.1.0"

TYPE_CHECKING = False  # importing typing would cost more than the rest of a launch
if TYPE_CHECKING:
    from ompplace._check import check, fix
    from ompplace._check.report import Finding, Repair, Report
    from ompplace._cpuset import CpuSet
    from ompplace._devices import Device
    from ompplace._errors import Error, PlacementWarning, PlanError, PreloadError, TopologyError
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
    "Claim": "_situation.claims",
    "CpuSet": "_cpuset",
    "Device": "_devices",
    "Error": "_errors",
    "Finding": "_check.report",
    "Launcher": "_launchers",
    "Node": "_topology",
    "OMPProcessManager": "_manager",
    "Placement": "_plan",
    "PlacementWarning": "_errors",
    "Plan": "_plan",
    "PlanError": "_errors",
    "PreloadError": "_errors",
    "Repair": "_check.report",
    "Report": "_check.report",
    "Topology": "_topology",
    "TopologyError": "_errors",
    "check": "_check",
    "claim": "_situation.claims",
    "create_omp_places": "_planning.planner",
    "detect_launcher": "_situation.launchers",
    "fix": "_check",
    "parse_mask": "_mask",
    "place": "_place",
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
        if name not in _MODULES:
            raise AttributeError(f"module 'ompplace' has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(f"ompplace.{_MODULES[name]}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
