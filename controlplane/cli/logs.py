"""`logs`."""

from controlplane.cli.attach import Viewer
from controlplane.cli.job_flags import LABEL
from controlplane.cli.parsing import Parser, checked, client_for
from controlplane.cli.terminal import say
from controlplane.client.follower import Follower
from controlplane.client.session import Session
from controlplane_agents.runtime.lines import StepNamer
from controlplane_schemas.units import parse_job_id


def logs(words: list[str]) -> int:
    parser = Parser("logs", "Print a job's stdout on stdout, and its stderr on stderr.")
    parser.add_argument("job", type=checked(parse_job_id), metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument(*LABEL.names, action="store_true", help=LABEL.help)
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        job, index = flags.job
        return print_output(client.session, job, index, flags.follow, flags.label)


def print_output(
    session: Session, job: int, index: int | None, follow: bool, label: bool, name_step: StepNamer | None = None
) -> int:
    viewer, follower = Viewer(session, label, name_step), Follower(session, job, index, follow)
    while not (viewer.finished(follower) or viewer.writer.error):
        viewer.wait()
        viewer.show(follower)
    if viewer.writer.error:
        raise viewer.writer.error
    if follower.files:
        say(f"this job writes to {' and '.join(follower.files)}")
    for gap in follower.gaps:
        say(str(gap))
    return 1 if follower.gaps else 0
