"""What tasks write down themselves, and so what really ran, whatever the manager believes."""

from collections import defaultdict

# An attempt holds its task's lock for as long as any of its processes lives, so even one that is killed shows its end.
_SCRIPT = """
task=$1.${CPLANE_ARRAY_INDEX:-0}
note() { echo "$1 $task $CPLANE_ATTEMPT $CPLANE_NODE $$" >> "$0/ledger"; }
exec 9>> "$0/locks/$task"
flock -n 9 || note overlap
note start
eval "$2"
note end
"""


class Ledger:
    def __init__(self, folder):
        self._folder = folder
        (folder / "locks").mkdir(parents=True)
        (folder / "ledger").touch()
        self._read = 0
        self._notes = {kind: defaultdict(list) for kind in ("start", "end", "overlap")}

    def command(self, name, work=":"):
        """The submitter gives the `name`, so that a submit which is applied twice shows too."""
        return ["sh", "-c", _SCRIPT, str(self._folder), name, work]

    def notes(self, kind):
        """For each task, as NAME.INDEX, the attempt, node and process id of each such line."""
        with open(self._folder / "ledger") as file:
            file.seek(self._read)
            text = file.read().rpartition("\n")[0]
        self._read += len(text) + bool(text)
        for what, task, attempt, node, pid in map(str.split, text.splitlines()):
            self._notes[what][task].append((int(attempt), node, int(pid)))
        return dict(self._notes[kind])

    def violations(self, plain, retryable, lost=()):
        """Of the tasks that were acknowledged, all must have ended but those that were reported as `lost`."""
        starts, ends = self.notes("start"), self.notes("end")
        found = [f"{task} had two attempts at once" for task in self.notes("overlap")]
        found += [f"{task} ran, but was never acknowledged" for task in starts.keys() - {*plain, *retryable}]
        found += [f"{task} was lost" for task in {*plain, *retryable} - ends.keys() - set(lost)]
        for task, each in starts.items():
            attempts = [attempt for attempt, _, _ in each]
            if len(attempts) > (1 if task in plain else len(set(attempts))):
                found.append(f"{task} started twice")
            elif attempts != sorted(attempts):
                found.append(f"{task} started an attempt after a later one")
        return sorted(found)
