"""The one place that chooses between an ordinary launch and an inference server's."""

from __future__ import annotations

from ompplace._engines.commands import engine_of, includes_vllm
from ompplace._launch.command import Worker, resolve, with_rank
from ompplace._launch.environment import changed, users_variables
from ompplace._launch.job import Job, make_job
from ompplace._launch.launch import Launch
from ompplace._launch.prepare import ordinary_launch
from ompplace._launch.shortfalls import overrides
from ompplace._options import Options
from ompplace._runtime.program import identify, this_interpreter
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence


def job_for_command(
    topology: Topology,
    options: Options,
    command: Sequence[str],
    environ: Mapping[str, str],
    *,
    obeyed_engine: str | None,
    substitutes: bool,
    hold_claim: bool,
    report: Callable[[str], None] | None,
) -> Job:
    """`obeyed_engine` is the value of --from."""
    has_shares = obeyed_engine is not None or options.map or options.strategy or options.near
    words = identify(command, environ).words if has_shares and command and options.children != 0 else ()
    if engine_of(words):
        from ompplace._engines.servers import split_options

        options, layout, warnings = split_options(words, options, obeyed_engine, substitutes)
        job = make_job(topology._warned(*warnings), options, environ, hold_claim, report)
        return job._replace(layout_of_ranks=layout)
    if obeyed_engine is not None:
        from ompplace._engines.plans import engine_job

        return engine_job(obeyed_engine, topology, options, environ)
    return make_job(topology, options, environ, hold_claim, report)


def prepare(job: Job, command: Sequence[str] | None, base: Mapping[str, str], cwd: str = "") -> Launch:
    """The launch of a command, or with None of this interpreter."""
    program = identify(command, base, cwd) if command else this_interpreter(base)
    if job.options.children != 0 and (engine := engine_of(program.words)):
        from ompplace._engines.servers import server_launch

        return server_launch(job, engine, program, base)
    launch = ordinary_launch(job, program, base, cwd)
    if command and includes_vllm(launch.preloads.choice.packages):
        from ompplace._engines.servers import script_launch

        return script_launch(job, program, base, cwd) or launch
    return launch


def prepare_workers(
    job: Job, command: list[str], environ: Mapping[str, str], substitute: bool
) -> tuple[list[Worker], list[str]]:
    """All that it takes to start each worker, and the warnings that this process should print."""
    workers: list[Worker] = []
    warnings: list[str] = []
    if not substitute and any("{rank}" in word.replace("${rank}", "") for word in command):
        warnings.append("the command gets {rank} as it stands; to have it replaced, add --substitute")
    launches: dict[tuple[str, ...], Launch] = {}
    for rank in (placement.rank for placement in job.plan):
        argv = with_rank(command, rank) if substitute else command
        path, key = resolve(argv[0], environ), tuple(argv)
        if key not in launches:
            launch = launches[key] = prepare(job, argv, environ)
            warnings += [*launch.warnings, *overrides(launch.plan, launch.counts, users_variables(environ))]
        placement = launches[key].plan.for_rank(rank)
        env = changed(environ, launches[key].changes(placement))
        if launches[key].is_plain:
            placement = placement._replace(bind="none")
        workers.append(Worker(placement=placement, path=path, argv=argv, env=env))
    launcher = job.situation.launcher
    if launcher and launcher.rank:  # Rank 0 prints those that all have in common.
        own = [*job.situation.own_warnings, *launch.preloads.choice.warnings]
        return workers, [f"rank {launcher.rank}: {each}" for each in own]
    return workers, warnings
