"""`run` under OMPPLACE_DISABLE. Every worker still starts, since each may have its own part of the work."""

from collections.abc import Mapping

from ompplace._launch.command import Worker, unplaced, with_rank
from ompplace._options import parse_options
from ompplace._situation.launchers import own_ranks
from ompplace.cli._arguments import Arguments
from ompplace.cli._planning import given_options, typed_job


def unplaced_workers(arguments: Arguments, environ: Mapping[str, str]) -> list[Worker]:
    ranks, size = _ranks(arguments, environ)
    command, substitutes = arguments.operands, "substitute" in arguments.flags
    return [
        unplaced(with_rank(command, rank) if substitutes else command, environ, rank, size) for rank in ranks
    ]


def _ranks(arguments: Arguments, environ: Mapping[str, str]) -> tuple[list[int], int]:
    """Those to start, and how many there are in all. The machine is read only where it decides that."""
    options = parse_options(given_options(arguments))
    names_devices = options.near and not options.follows_gpus
    if options.map or options.strategy or names_devices or "from" in arguments.values:
        plan = typed_job(arguments, environ).plan
        return [each.rank for each in plan], plan.workers
    launcher = None if options.has_layout else own_ranks(environ)
    size = options.workers or (launcher and launcher.size) or 1
    if options.rank is not None:
        return [options.rank], size
    return [launcher.rank] if launcher else list(range(size)), size
