"""Launch latency, task throughput and output rate, with durability and validation on as always."""

import statistics

from benchmarks.timing import command, race, scratch_and_broker, seconds, works
from support.broker import wait_until
from support.cluster import CPLANE, running_cluster

SLOTS = 64
OUTPUT_MB = 400


def launch(embedded, rabbit):
    gateway = {**rabbit.env, "CPLANE_BROKER": f"unix:{rabbit.home}/gateway.sock"}
    for ranks in (1, 4, 32):
        run = (CPLANE, "run", "-n", ranks, "true")
        rivals = {
            "cplane, embedded": command(run, embedded.env),
            "cplane, gateway to RabbitMQ": command(run, gateway),
            "cplane, straight to RabbitMQ": command(run, rabbit.env),
            "Client, embedded": lambda ranks=ranks: embedded.client.run(["true"], ntasks=ranks),
            "Client, RabbitMQ": lambda ranks=ranks: rabbit.client.run(["true"], ntasks=ranks),
        }
        if works("srun", "true"):
            rivals["srun"] = command(("srun", "-n", ranks, "true"))
        race(f"run -n {ranks} true", rivals)


def throughput(name, cluster):
    client = cluster.client

    def array():
        assert client.wait(client.submit(["/bin/true"], array=range(10_000))).elements == {"completed": 10_000}

    def separate():
        assert {job.state for job in client.wait_many(client.submit_many([["/bin/true"]] * 3000))} == {"completed"}

    for kind, action, count in (("one array", array, 10_000), ("separate jobs", separate, 3000)):
        rates = sorted(count / seconds(action) for _ in range(3))
        print(f"/bin/true as {kind}, {name}: {statistics.median(rates):,.0f}/s ({rates[0]:,.0f} to {rates[-1]:,.0f})")


def output(name, cluster):
    script = f"yes {'x' * 79} | head -c {OUTPUT_MB // 4}000000"
    taken = statistics.median(
        seconds(command((CPLANE, "run", "-n", 4, "sh", "-c", script), cluster.env)) for _ in range(3)
    )
    print(f"stdout from 4 ranks, {name}: {OUTPUT_MB / taken:,.0f} MB/s")


def main():
    with (
        scratch_and_broker() as (folder, broker),
        running_cluster(folder / "embedded", None, ["node"], SLOTS) as embedded,
        running_cluster(folder / "rabbit", broker.url, ["node"], SLOTS) as rabbit,
    ):
        rabbit.start("gateway", "serve", "gateway")
        wait_until((rabbit.home / "gateway.sock").exists, "the gateway")
        launch(embedded, rabbit)
        for name, cluster in (("embedded", embedded), ("RabbitMQ", rabbit)):
            throughput(name, cluster)
            output(name, cluster)


if __name__ == "__main__":
    main()
