"""Stands in for FairMQ 1.10's bsampler, proxy and sink, as they were measured: `fairmq_standin.py ROLE OPTION...`.

It keeps their awkward habits on purpose. tests/integration/test_fairmq.py runs the same tests on the real ones.
"""

import contextlib
import json
import os
import select
import signal
import sys
import threading
import time

SEVERITIES = ["trace", "debug", "info", "state", "warn", "error", "fatal", "nolog"]
COMMON = {
    "severity": "",
    "verbosity": "medium",
    "color": True,
    "log-to-file": "",
    "id": "",
    "control": "dynamic",
    "mq-config": None,
    "config-key": None,
}
OWN = {
    "bsampler": {"out-channel": "data", "msg-size": 1000000, "max-iterations": 0, "msg-rate": 0.0},
    "proxy": {"in-channel": "data-in", "out-channel": "data-out"},
    "sink": {"in-channel": "data", "out-filename": "", "max-iterations": 0},
}
TYPES = {str: "string", bool: "bool", int: "unsigned long", float: "float", type(None): "<unknown>"}
# For each key: its transition, the words of its echo, where it is legal, and the states that it leads through.
KEYS = {
    "i": ("INIT DEVICE", "init device", ["IDLE"], ["INITIALIZING DEVICE", "INITIALIZED"]),
    "b": ("BIND", "bind", ["INITIALIZED"], ["BINDING", "BOUND"]),
    "x": ("CONNECT", "connect", ["BOUND"], ["CONNECTING", "DEVICE READY"]),
    "j": ("INIT TASK", "init task", ["DEVICE READY"], ["INITIALIZING TASK", "READY"]),
    "r": ("RUN", "run", ["READY"], ["RUNNING"]),
    "s": ("STOP", "stop", ["RUNNING"], ["READY"]),
    "t": ("RESET TASK", "reset task", ["READY"], ["RESETTING TASK", "DEVICE READY"]),
    "d": ("RESET DEVICE", "reset device", ["INITIALIZED", "BOUND", "DEVICE READY"], ["RESETTING DEVICE", "IDLE"]),
    "q": ("END", "end", ["IDLE"], ["EXITING"]),
}


class Failure(Exception):
    pass


def say(text):
    try:
        os.write(1, text.encode())
    except BrokenPipeError:
        signal.raise_signal(signal.SIGKILL)


def parse(defaults, words):
    options, seen = dict(defaults), set()
    for at, word in enumerate(words):
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or name not in defaults:
            continue
        if name in seen:
            raise Failure(f"option '--{name}' cannot be specified more than once")
        if equals and not value:
            raise Failure(f"the argument for option '--{name}' should follow immediately after the equal sign")
        seen.add(name)
        value = value if equals else words[at + 1]
        convert = {bool: {"true": True, "false": False}.__getitem__, int: int, float: float}
        try:
            options[name] = convert.get(type(defaults[name]), str)(value)
        except (KeyError, ValueError):
            raise Failure(f"the argument ('{value}') for option '--{name}' is invalid") from None
    return options


class Device:
    def __init__(self, role, options):
        self.role, self.options = role, options
        self.severity = os.environ.get("FAIRMQ_SEVERITY") or options["severity"] or "info"
        self.state, self.ahead = "IDLE", []
        self.changed = threading.Condition()
        self.config, self.sockets = {}, {}
        self.iterations = 0  # It is never reset.
        self.signalled = False

    def log(self, severity, text):
        if self.options["log-to-file"] or SEVERITIES.index(severity) < SEVERITIES.index(self.severity):
            return
        tag = f"\x1b[01;35m{severity.upper()}\x1b[0m" if self.options["color"] else severity.upper()
        prefixes = {"verylow": "", "low": f"[{tag}] "}
        say(prefixes.get(self.options["verbosity"], f"[{time.strftime('%T')}][{tag}] ") + f"{text}\n")

    def request(self, key):
        name, _, sources, states = KEYS[key]
        with self.changed:
            if self.ahead:
                self.log("state", f"Transition {name} incoming, but another state transition is already ongoing.")
            elif self.state not in sources:
                self.log("state", f"No transition from state {self.state} on transition {name}")
            else:
                self.ahead = list(states)
                self.changed.notify_all()

    def settle(self):
        with self.changed:
            self.changed.wait_for(lambda: not self.ahead)

    def control(self):
        for key in "ibxjr":
            self.request(key)
            self.settle()
        if self.options["control"] == "static":
            with self.changed:
                self.changed.wait_for(lambda: self.state == "READY" or self.signalled)
        else:
            self.obey_keys()
        self.settle()
        while self.state not in ("EXITING", "ERROR"):
            self.request(next(key for key in "stdq" if self.state in KEYS[key][2]))
            self.settle()

    def obey_keys(self):
        say("Following control commands are available:\n\n [h] help, [c] check current device state\n\n")
        key = unread = ""
        while key != "q" and not self.signalled and self.state != "ERROR":
            if not select.select([0], [], [], 0.1)[0]:
                continue
            # A second key stays in the buffer until more input comes. At the end of input, the last key repeats.
            unread = unread or os.read(0, 4096).decode()
            key, unread = unread[:1] or key, unread[1:]
            if key == "c":
                say("\n --> [i] check current state\n\n")
                self.log("state", self.state)
            elif key in KEYS:
                say(f"\n --> [{key}] {KEYS[key][1]}\n\n")
                if key != "q":
                    self.request(key)
            else:
                say(f"Invalid input: [{key}]. ")

    def serve(self):
        self.log("state", "Starting FairMQ state machine --> IDLE")
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))
        threading.Thread(target=self.control, daemon=True).start()
        work = {
            "INITIALIZING DEVICE": self.read_config,
            "BINDING": lambda: self.attach("bind"),
            "CONNECTING": lambda: self.attach("connect"),
            "RUNNING": self.run,
            "RESETTING DEVICE": self.close,
        }
        try:
            while self.state != "EXITING":
                with self.changed:
                    self.changed.wait_for(lambda: self.ahead)
                    self.log("state", f"{self.state} ---> {self.ahead[0]}")
                    self.state = self.ahead.pop(0)
                    self.changed.notify_all()
                work.get(self.state, lambda: None)()
        except Failure:
            self.state = "ERROR"
            time.sleep(0.1)  # For the key reader to notice.
            raise
        finally:
            self.log("state", "Exiting FairMQ state machine")

    def read_config(self):
        """What a later file leaves out stays as it was."""
        import zmq  # Late, so that --print-options is quick.

        self.context = zmq.Context()
        with open(self.options["mq-config"]) as file:
            devices = json.load(file)["fairMQOptions"]["devices"]
        for device in devices:
            if device["id"] == (self.options["config-key"] or self.options["id"]):
                for channel in device["channels"]:
                    self.config.update({(channel["name"], at): each for at, each in enumerate(channel["sockets"])})

    def attach(self, method):
        import zmq

        for (name, index), fields in self.config.items():
            if fields["method"] != method:
                continue
            socket = self.sockets[name, index] = self.context.socket(getattr(zmq, fields["type"].upper()))
            socket.linger, socket.sndtimeo, socket.rcvtimeo = int(fields.get("linger", 500)), 100, 100
            if fields["type"] == "sub":
                socket.subscribe(b"")
            for endpoint in fields["address"].split(","):
                try:
                    connects = method == "connect" or endpoint.startswith("+")
                    (socket.connect if connects else socket.bind)(endpoint.lstrip("+"))
                except zmq.ZMQError:
                    if fields.get("autoBind", "true") == "true":
                        socket.bind_to_random_port("tcp://127.0.0.1", 22000, 23000)
                        continue
                    self.log("error", f"failed to attach channel {name}[{index}] ({method} on {fields['address']})")
                    reason = "1 of the binding channels could not initialize. Initial configuration incomplete."
                    self.log("error", reason)
                    raise Failure(reason) from None

    def close(self):
        self.context.destroy()
        self.sockets.clear()

    def channel(self, option):
        if (self.options[option], 0) not in self.sockets:
            self.log("error", f"GetChannel(): '{self.options[option]}[0]' does not exist.")
            raise Failure("unordered_map::at")
        return self.sockets[self.options[option], 0]

    def transfer(self, call, *arguments):
        """A pending transition is noticed only when 100 ms pass with no progress."""
        import zmq

        while True:
            try:
                return call(*arguments) or True
            except zmq.Again:
                if self.ahead:
                    return None

    def is_last(self):
        """This is why --max-iterations N means N+1."""
        if 0 < self.options["max-iterations"] <= self.iterations:
            return True
        self.iterations += 1
        return False

    def run(self):
        self.log("info", "fair::mq::Device running...")
        getattr(self, self.role)()
        with self.changed:
            self.ahead = self.ahead or ["READY"]

    def bsampler(self):
        out, rate = self.channel("out-channel"), self.options["msg-rate"]
        self.log("info", f"Starting the benchmark with message size of {self.options['msg-size']}")
        while not self.ahead and not (self.transfer(out.send, bytes(self.options["msg-size"])) and self.is_last()):
            time.sleep(1 / rate if rate else 0)
        self.log("info", f"Done {self.iterations} iterations in 0ms.")

    def proxy(self):
        source = self.channel("in-channel")
        while not self.ahead and (parts := self.transfer(source.recv_multipart)):
            self.transfer(self.channel("out-channel").send_multipart, parts)

    def sink(self):
        source = self.channel("in-channel")
        with open(self.options["out-filename"] or os.devnull, "wb") as file:
            while not self.ahead:
                if parts := self.transfer(source.recv_multipart):
                    file.writelines(parts)
                    if self.is_last():
                        break
        self.log("info", f"Received {self.iterations} messages in 0ms.")


def main(role, *words):
    device = None
    try:
        options = parse({**COMMON, **OWN[role]}, words)
        if "--print-options" in words:
            for name, value in options.items():
                shown = "" if value is None else str(value).lower() if isinstance(value, bool) else value
                say(f"{name}:{shown}:{TYPES[type(value)]}:An option: one of {len(options)}\n")
            return 0
        device = Device(role, options)
        device.serve()
        return 0
    except Failure as failure:
        text = f"Uncaught exception reached the top of main: {failure}"
        device.log("error", text) if device else say(f"[ERROR] {text}\n")
        return 1


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        os._exit(main(*sys.argv[1:]))
