"""HTTP requests to our own servers, and the dashboard's stream of panels."""

import contextlib
import json
import urllib.error
import urllib.parse
import urllib.request

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, method="GET"):
    """The status, and the body."""
    try:
        with _DIRECT.open(urllib.request.Request(url, method=method), timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


@contextlib.contextmanager
def dashboard(cluster, *flags):
    """Its address. It must end cleanly when it is told to."""
    process = cluster.popen("dashboard", *flags)
    try:
        yield process.stdout.readline().strip()
    finally:
        process.terminate()
        _, errors = process.communicate(timeout=20)
    assert (process.returncode, "Traceback" in errors) == (0, False), errors


def untroubled(found):
    """A slow machine may make the cluster or a node seem silent for a moment."""
    return not any(panel.get("trouble") or panel.get("note") for panel in found.values())


def panels(url, *names, until=untroubled, **view):
    """By name, as soon as they have all come and satisfy `until`."""
    found = {}
    with _DIRECT.open(f"{url}stream?{urllib.parse.urlencode(view)}", timeout=20) as stream:
        for line in stream:
            if line.startswith(b"data: "):
                found.update([json.loads(line.removeprefix(b"data: "))])
                if found.keys() >= set(names) and until(found):
                    return found
    raise AssertionError("the stream has ended")
