"""A device that does what its properties say.

`fail_in` and `wait_in` name a hook; it waits there until the file `gate` exists. It sends on channel `out` the numbers
below `limit`, or passes on what comes from `in`, taking `delay` seconds for each. With `role` it asks or answers
instead, and with `hoard` it makes so many properties of `size` characters. It prints each reset.
"""

import itertools
import os
import time

from controlplane import Device


class Puppet(Device):
    def _obey(self, hook):
        self.properties.update(pid=os.getpid(), hooks=f"{self.properties.get('hooks', '')} {hook}".strip())
        while self.properties.get("wait_in") == hook and not os.path.exists(self.properties.get("gate", "")):
            time.sleep(0.01)
        if self.properties.get("fail_in") == hook:
            raise RuntimeError(f"told to fail in {hook}")

    def init(self):
        self._obey("init")
        self.properties.update(count=0, total=0)
        for number in range(int(self.properties.get("hoard", 0))):
            self.properties[f"hoard.{number}"] = "x" * int(self.properties["size"])

    def init_task(self):
        self._obey("init_task")

    def reset_task(self):
        self._obey("reset_task")

    def reset(self):
        self._obey("reset")
        print("reset")

    def _converse(self):
        while True:
            if self.properties["role"] == "ask":
                self.channels["out"].send(b"?")
                self.channels["out"].receive()
                self.sleep(0.005)
            else:
                request = self.channels["in"].receive()
                if self.properties.get("fail_in") == "answer":
                    self._obey("answer")
                self.channels["in"].send(request)
            self.properties["count"] += 1

    def run(self):
        self._obey("run")
        if "uses" in self.properties:
            self.channels[self.properties["uses"]].receive()
        if "role" in self.properties:
            self._converse()
        if not self.channels:
            super().run()
        limit = int(self.properties.get("limit", 10**9))
        for number in itertools.count() if "in" in self.channels else range(limit):
            if "in" in self.channels:
                number = int(self.channels["in"].receive().split()[0])
            if "delay" in self.properties:
                self.sleep(float(self.properties["delay"]))
            if "out" in self.channels:
                self.channels["out"].send(b"%d " % number + b"x" * int(self.properties.get("padding", 0)))
            self.properties.update(count=self.properties["count"] + 1, total=self.properties["total"] + number)


if __name__ == "__main__":
    Puppet().serve()
