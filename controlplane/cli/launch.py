"""`run`, `submit` and `logs`."""

from controlplane.cli.attach import Attachment, Viewer, has_input, outcome
from controlplane.cli.job_flags import job_parser, parse_job
from controlplane.cli.parsing import Parser, checked, client_for
from controlplane.cli.terminal import say
from controlplane.client.follower import Follower
from controlplane.units import parse_job_id

_LABEL_HELP = "begin each line with its rank, and in an array its index"


def run(words: list[str]) -> int:
    parser = job_parser("run", "Run a job. Its output streams back, and its exit code becomes this command's.")
    parser.add_argument("-l", "--label", action="store_true", help=_LABEL_HELP)
    flags, command, options = parse_job(parser, words)
    with client_for(flags) as client:
        submission = client.submission(command, options, attached=True, stdin=has_input() and flags.array is None)
        return Attachment(client.session, flags.label).run(submission)


def submit(words: list[str]) -> int:
    parser = job_parser("submit", "Queue a job, and print its id once it is durable.")
    parser.add_argument("-W", "--wait", action="store_true", help="then wait, and exit with the job's code")
    flags, command, options = parse_job(parser, words)
    with client_for(flags) as client:
        job = client.submit(command, **options)
        print(job, flush=True)
        return outcome(client.wait_many([job], known=True)[0]) if flags.wait else 0


def logs(words: list[str]) -> int:
    parser = Parser("logs", "Print a job's stdout on stdout, and its stderr on stderr.")
    parser.add_argument("job", type=checked(parse_job_id), metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")
    parser.add_argument("-l", "--label", action="store_true", help=_LABEL_HELP)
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
