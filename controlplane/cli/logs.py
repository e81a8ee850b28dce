"""`logs`."""

from controlplane.cli.attach import Viewer
from controlplane.cli.job_flags import LABEL
from controlplane.cli.parsing import Parser, checked, client_for
from controlplane.cli.terminal import say
from controlplane.client.follower import Follower
from controlplane.units import parse_job_id


def logs(words: list[str]) -> int:
    parser = Parser("logs", "Print a job's stdout on stdout, and its stderr on stderr.")
    parser.add_argument("job", type=checked(parse_job_id), metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument(*LABEL.names, action="store_true", help=LABEL.help)
    flags = parser.parse_args(words)
    with client_for(flags) as client:
        viewer = Viewer(client.session, flags.label)
        job, index = flags.job
        follower = Follower(client.session, job, index, flags.follow)
        while not (viewer.finished(follower) or viewer.writer.error):
            viewer.wait()
            viewer.show(follower, explain_waits=True)
    if viewer.writer.error:
        raise viewer.writer.error
    if follower.files:
        say(f"this job writes to {' and '.join(follower.files)}")
    for gap in follower.gaps:
        say(str(gap))
    return 1 if follower.gaps else 0
