"""Turns the names of --near that count as the program does into PCI addresses, which the planner takes."""

from __future__ import annotations

from ompplace._errors import PlanError
from ompplace._options import EACH_GPU
from ompplace._planning.nearness import local_cpus
from ompplace._planning.visibility import Visible, visible_gpus
from ompplace._record import Record
from ompplace._text import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from ompplace._plan import Placement
    from ompplace._topology import Topology

    View = tuple[str, ...]  # the addresses of the GPUs that one command sees, in its order


def is_relative(name: str) -> bool:
    return name == EACH_GPU or name.startswith("cuda:")


class Near(Record):
    """`views` has each command's, once a launcher's ranks have told each other. Otherwise all see alike."""

    names: Sequence[str]
    visible: Visible
    views: Sequence[View] = ()

    @property
    def view(self) -> View:
        return tuple(device.address for device in self.visible.devices)

    @property
    def is_relative(self) -> bool:
        return any(map(is_relative, self.names))

    def _refusal(self, name: str) -> PlanError:
        way_out = "correct that, or name the host's GPU, as in gpu:0" if self.visible.host else "drop --near"
        return PlanError(f"--near {name:.40}: {self.visible}; {way_out}")

    def may_differ_among(self, ranks: int) -> bool:
        return self.is_relative and bool(self.visible.limits or len(self.view) < ranks)

    @property
    def likely_ranks(self) -> int:
        """For a launcher that does not say."""
        return len(self.view) if len(self.view) > 1 else len(self.visible.host)

    def without_others_views(self, rank: int, size: int) -> tuple[Near, int]:
        """A guess at them, and at which worker of the plan this rank is.

        With a rank for each of the host's GPUs, and one in sight, each is taken to have its own.
        """
        host = [device.address for device in self.visible.host]
        if len(self.view) != 1 or size != len(host):
            return self, rank
        return self._replace(views=[(address,) for address in host]), host.index(self.view[0])

    def addresses(self, commands: int | None, children: int = 1) -> tuple[str, ...]:
        """A name for each worker."""
        names = self.names
        if not self.is_relative or len(names) not in (1, commands or len(names)):
            return tuple(names)
        names = [*names] * ((commands or len(names)) * children // len(names))
        views = self.views or [self.view] * len(names)
        return tuple(self._address(name, at, views[at // children]) for at, name in enumerate(names))

    def _address(self, name: str, worker: int, view: View) -> str:
        if name == EACH_GPU:
            if worker >= len(view) and self.visible.fault:
                raise self._refusal(name)
            return view[worker % len(view)]
        if not is_relative(name):
            return name
        number = name.removeprefix("cuda:")
        if not number.isdecimal() or len(number) > 8:
            raise PlanError(f"--near {name!r:.40}: give a number, as in cuda:0")
        if int(number) >= len(view):
            raise self._refusal(name)
        return view[int(number)]

    def warnings(self, addresses: Sequence[str]) -> Iterator[str]:
        if self.is_relative:
            yield from self.visible.warnings
        are_too_few = 1 < len(self.view) < len(addresses)
        if EACH_GPU in self.names and are_too_few and len({*addresses}) < len(addresses):
            yield (
                f"--near gpu: {counted(len(addresses), 'worker')} for {counted(len(self.view), 'GPU')}, so "
                "they are taken to use them in turn; for another order, list cuda:N for each"
            )
        for device in self.visible.host:
            named = [name for name in device.names if name.startswith("gpu:") and name in self.names]
            if named and device not in self.visible.devices and not self._is_unsure:
                yield (
                    f"--near {named[0]} is the host's GPU of that number, which is hidden: {self.visible}; "
                    "cuda:N counts as the program does"
                )

    @property
    def _is_unsure(self) -> bool:
        """A UUID or a MIG instance that could not be looked up may be any GPU's."""
        return self.visible.last_word.startswith(("GPU-", "MIG-"))


def find_near(topology: Topology, names: Sequence[str], environ: Mapping[str, str]) -> Near:
    near = Near(names=names, visible=visible_gpus(topology.devices, environ))
    if near.is_relative and not near.view:
        raise near._refusal(next(filter(is_relative, names)))
    return near


def far_ranks(
    topology: Topology, ranks: Sequence[Placement], own: int | None, environ: Mapping[str, str]
) -> Iterator[str]:
    """A warning, if the ranks look like one for each GPU. `own` is the rank that has this environment."""
    visible = visible_gpus(topology.devices, environ)
    if len(visible.devices) == len(ranks):
        pairs = list(zip(ranks, visible.devices, strict=True))
    elif own is not None and len(visible.devices) == 1 and len(visible.host) == len(ranks):
        pairs = [(ranks[own], visible.devices[0])]
    else:
        return
    for placement, device in pairs:
        local = local_cpus(topology, device)
        if local and local.isdisjoint(placement.share):
            yield (
                f"rank {placement.rank} is far from its GPU, {device.names[0]}; "
                "if each rank uses its own, add --near gpu"
            )
            return
