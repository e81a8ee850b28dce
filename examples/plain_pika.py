"""Submits a job and follows its events with pika alone: python examples/plain_pika.py amqp://... PROGRAM [ARG...]"""

import json
import os
import re
import sys
import time
import uuid

import pika

PATIENCE_SECONDS = 30
REPEAT_SECONDS = 5  # Longer than the 3 s for which the manager holds a request for news.


class Cluster:
    def __init__(self, url):
        parameters = pika.URLParameters(url)
        self.account, self.token = parameters.credentials.username, uuid.uuid4().hex
        escaped = re.sub(rb"[^\w-]", lambda byte: b"%%%02X" % ord(byte[0]), self.account.encode()).decode()
        self.channel = pika.BlockingConnection(parameters).channel()
        self.queue = f"cplane.reply.{escaped}.{self.token}"
        self.channel.queue_declare(self.queue, exclusive=True)
        self.channel.queue_bind(self.queue, "cplane.replies", f"{escaped}.{self.token}")
        self.inbox = self.channel.consume(self.queue, auto_ack=True, inactivity_timeout=REPEAT_SECONDS)

    def ask(self, request):
        """A repeat has the same id, so the manager applies it once."""
        request = {**request, "id": uuid.uuid4().hex, "expires": time.time() + PATIENCE_SECONDS}
        properties = pika.BasicProperties(user_id=self.account, reply_to=self.token)
        while time.time() < request["expires"]:
            self.channel.basic_publish(
                "cplane.commands", "manager", json.dumps({"v": 1, "events": [request]}), properties
            )
            _, sender, body = next(self.inbox)
            from_manager = body and sender.user_id and not sender.user_id.startswith("node.")
            for reply in json.loads(body)["events"] if from_manager else ():
                if reply["to"] == request["id"] and reply["type"] == "reply.error":
                    sys.exit(f"{reply['code']}: {reply['message']}")
                if reply["to"] == request["id"]:
                    return reply
        sys.exit("no manager answers")

    def events(self, job):
        """Each request is held until there is news, and goes on where the last one ended, so none is missed."""
        after = 0
        while True:
            page = self.ask({"type": "events.read", "job": job, "after": after, "hold": True})
            yield from page["events"]
            after = page["after"]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    cluster = Cluster(sys.argv[1])
    spec = {"programs": [{"argv": sys.argv[2:], "tasks": 1}], "cwd": os.getcwd(), "env": {"PATH": os.environ["PATH"]}}
    for event in cluster.events(cluster.ask({"type": "job.submit", "spec": spec})["job"]):
        print(json.dumps(event), flush=True)
        if event["type"] == "job.ended":
            sys.exit(event["exit_code"])
