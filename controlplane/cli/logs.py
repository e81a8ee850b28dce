"""`logs`."""

from controlplane.cli.asking import client_for
from controlplane.cli.job_flags import LABEL
from controlplane.cli.parsing import Parser, checked
from controlplane.cli.terminal import say
from controlplane.cli.viewer import Viewer
from controlplane.client.client import Client
from controlplane.client.follower import Follower
from controlplane.client.session import Session
from controlplane.errors import Refused
from controlplane_agents.keeper.outfiles import expand_for_job
from controlplane_agents.runtime.lines import StepNamer
from controlplane_schemas.limits import MAX_INTEGER
from controlplane_schemas.names import job_label
from controlplane_schemas.units import parse_job_id, whole_number

_STEPS_LISTED = 20


def _job_and_step(text: str) -> tuple[int, int | None, int | None]:
    job, has_step, step = text.partition(".")
    return *parse_job_id(job), whole_number(MAX_INTEGER, 0)(step) if has_step else None


def logs(words: list[str]) -> int:
    parser = Parser("logs", "Print a job's stdout on stdout, and its stderr on stderr.")
    parser.add_argument("job", type=checked(_job_and_step), metavar="ID", help="a job, or one of its steps: 42.3")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument(*LABEL.names, action="store_true", help=LABEL.help)
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        job, index, step = flags.job
        viewer, follower = Viewer(client.session, flags.label), Follower(client.session, job, index, flags.follow)
        viewer.only_step = step
        code = _print(viewer, follower)
        if follower.files or step:
            _list_steps(client, job_label(job, index), step)
        return code


def _list_steps(client: Client, job: str, only: int | None) -> None:
    steps = client.show(job).steps
    if only is not None and only > (steps[-1].step if steps else only):
        raise Refused("unknown_step", f"job {job} has no step {only}; see `cplane show {job}`")
    if only is None and steps[_STEPS_LISTED:]:
        say(f"`cplane show {job}` lists the steps before these")
    for step in steps[-_STEPS_LISTED:] if only is None else ():
        code = f", exit code {step.exit_code}" if step.exit_code else ""
        say(f"step {job}.{step.step} ({step.name}): {step.state}{code}")


def print_output(
    session: Session, job: int, index: int | None, follow: bool, label: bool, name_step: StepNamer | None = None
) -> int:
    return _print(Viewer(session, label, name_step), Follower(session, job, index, follow))


def _print(viewer: Viewer, follower: Follower) -> int:
    while not (viewer.finished(follower) or viewer.writer.error):
        viewer.wait()
        viewer.show(follower)
    if viewer.writer.error:
        raise viewer.writer.error
    if follower.files and (job := follower.job):
        files = (expand_for_job(each, job.id, job.element, job.name, bool(job.elements)) for each in follower.files)
        say(f"this job writes to {' and '.join(files)}")
    for gap in follower.gaps:
        say(str(gap))
    return 1 if follower.gaps else 0
