"""Steps between real agents on RabbitMQ, and what they survive."""

import hashlib

from slurm.running import Batch
from support.broker import wait_until

BYTES = 6_000_000


def test_a_step_rides_through_the_loss_of_the_manager_and_both_agents_but_not_of_a_keeper(rabbit_cluster, tmp_path):
    cluster, data = rabbit_cluster, hashlib.shake_128(b"input").digest(BYTES)
    (tmp_path / "data").write_bytes(data)
    body = """
    srun -r 1 -n 1 sh -c 'echo began >&2; until [ -e go ]; do sleep 0.02; done; cat; exit 3' < data > copy &
    first=$!
    until [ -e go ]; do sleep 0.02; done
    srun -Q sh -c 'echo $CPLANE_NODE >> ran'
    wait $first; echo "status $?"
    srun sleep 99"""
    job = Batch(cluster, tmp_path, body, "-N", 2)
    job.wait_for("began")
    first, second = cluster.job(job.id).nodes
    for name in ("manager", first, second):
        cluster.kill(name)
    (tmp_path / "go").touch()
    cluster.start_agent(first)
    cluster.start_agent(second)
    wait_until(lambda: (tmp_path / "copy").stat().st_size == BYTES, "the output, with no manager", 60)
    cluster.start_manager()
    job.wait_for("status 3")
    assert ((tmp_path / "copy").read_bytes() == data, sorted((tmp_path / "ran").read_text().split())) == (
        True,
        ["node1", "node2"],
    )
    wait_until(lambda: job.step_states == ["failed", "completed", "running"], "the last step")
    cluster.keeper(second).kill()
    assert (job.wait().reason, job.step_states[-1]) == ("keeper_died", "lost")
