"""The devices of pipeline.toml. `cplane topo get pipeline` shows what has passed."""

import itertools
import sys

from controlplane import Device


class Tally(Device):
    """Counts the numbers of each run in its properties, and prints that at the end."""

    verb = ""

    def run(self):
        count = total = 0
        try:
            self.properties.update(count=count, total=total)
            for number in self.numbers():
                count, total = count + 1, total + number
                self.properties.update(count=count, total=total)
        finally:
            print(f"{self.verb} {count} messages, with the sum {total}")


class Sampler(Tally):
    verb = "sent"

    def numbers(self):
        for number in itertools.count(1):
            self.channels["raw"].send(b"%d" % number)
            yield number
            if rate := float(self.properties["rate"]):  # 0 is as fast as it can.
                self.sleep(1 / rate)


class Processor(Device):
    def run(self):
        raw, cooked = self.channels["raw"], self.channels["cooked"]
        while True:
            cooked.send(raw.receive(), self.path.encode())


class Sink(Tally):
    verb = "received"

    def numbers(self):
        while True:
            number, *_ = self.channels["cooked"].receive_parts()
            yield int(number)


if __name__ == "__main__":
    {"sampler": Sampler, "processor": Processor, "sink": Sink}[sys.argv[1]]().serve()
