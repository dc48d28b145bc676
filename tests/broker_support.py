"""A real nats-server on loopback, and a plain nats-py connection to it that shares no code with Bonnie."""

import asyncio
import hashlib
import json
import os
import queue
import shutil
import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import nats
import pytest
import requests
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from support import reserved_port, until

from bonnie.cli import main

TASKS = "21dd90d2b9be14dbcea18bdc27602d2863580095b7bdf4e2971d99b9deea7719"  # of shop.tasks
INPUT = f"bonnie-input-{TASKS}"
IDS = ("task_id", "attempt_id", "run_id", "agent_id")


class NatsServer:
    """It keeps its port and its storage when it is started again."""

    def __init__(self, folder, config="", env=None):
        self.program = shutil.which("nats-server", path=f"{os.environ.get('PATH', '')}:/usr/sbin")
        if self.program is None:
            pytest.skip("nats-server is missing. Install it with: sudo apt-get install nats-server")
        self.folder = Path(folder) / "nats"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config = config
        if not isinstance(config, Path):
            self.config = self.folder / "server.conf"
            self.config.write_text(f'jetstream {{ store_dir: "{self.folder}" }}\n{config}')
        self.env = env or {}
        self.port = reserved_port()
        self.process = None

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def start(self):
        command = [self.program, "-c", self.config, "-a", "127.0.0.1", "-p", str(self.port), "-m", "-1"]
        with (self.folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--ports_file_dir", self.folder], env=os.environ | self.env, stdout=log, stderr=log
            )
        ports = self.folder / f"nats-server_{self.process.pid}.ports"

        def is_ready():
            assert self.process.poll() is None, self.log
            return "Server is ready" in self.log and ports.exists() and ports.read_text()

        self.ports = json.loads(until(is_ready))
        self.url = self.ports["nats"][0]

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def subscriptions(self):
        """The subjects that clients are subscribed to now."""
        clients = requests.get(f"{self.ports['monitoring'][0]}/connz?subs=1", timeout=30).json()
        return sorted(
            each for client in clients["connections"] for each in client.get("subscriptions_list", ())
        )

    def wait_for(self, subject):
        """An agent connects in the background; this returns once it listens on the subject."""
        until(lambda: subject in self.subscriptions())


@contextmanager
def nats_server(tmp_path, config="", env=None):
    """`config` is text to add to a JetStream configuration, or the path of a whole one."""
    server = NatsServer(tmp_path, config, env)
    try:
        server.start()
        yield server
    finally:
        if server.process is not None:
            server.kill()


class Plain:
    """nats-py on a loop of its own, called from the test's thread."""

    def __init__(self, url, **options):
        self.loop = asyncio.new_event_loop()
        self.errors = []
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

        async def note(error):
            self.errors.append(str(error))

        options = {"reconnect_time_wait": 0.05, "max_reconnect_attempts": -1, "connect_timeout": 30} | options
        self.nc = self.call(nats.connect(url, error_cb=note, **options))
        self.js = self.nc.jetstream(timeout=30)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(60)

    def flush(self):
        self.call(self.nc.flush())
        self.call(self.nc.flush())  # the first ping can overtake what is buffered

    def listen(self, subject):
        """A queue of the subject's messages."""
        heard = queue.Queue()

        async def keep(message):
            heard.put(message)

        self.call(self.nc.subscribe(subject, cb=keep))
        self.flush()
        return heard

    def publish(self, subject, payload, **options):
        self.call(self.nc.publish(subject, as_bytes(payload), **options))

    def store(self, subject, payload, **options):
        return self.call(self.js.publish(subject, as_bytes(payload), **options))

    def request(self, subject, payload):
        return json.loads(self.call(self.nc.request(subject, as_bytes(payload), timeout=30)).data)

    def close(self):
        self.call(self.nc.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


def certificate(folder):
    """The paths of a new self-signed certificate for 127.0.0.1, and of its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "broker")])
    now, day = datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    signed = builder.add_extension(address, critical=False).sign(key, SHA256())
    (folder / "cert.pem").write_bytes(signed.public_bytes(Encoding.PEM))
    (folder / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return str(folder / "cert.pem"), str(folder / "key.pem")


def traced(journal):
    """What `bonnie trace` says went wrong, on one line."""
    return " ".join(
        CliRunner().invoke(main, ["trace", "--problems", "--journal", str(journal)]).output.split()
    )


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def consumer_info(plain, root="shop"):
    """Of the consumer that a root's agents share."""
    name = digest(f"{root}.tasks")
    return plain.call(plain.js.consumer_info(f"bonnie-input-{name}", f"bonnie-{name}"))


def is_drained(plain, root="shop"):
    info = consumer_info(plain, root)
    return info.delivered.stream_seq and not info.num_pending and not info.num_ack_pending


def provision(plain, root="shop", *, ack_wait, agent_id="a1"):
    """Make the input stream and its consumers as an operator would, for a quicker redelivery."""
    name = digest(f"{root}.tasks")
    stream = f"bonnie-input-{name}"
    plain.call(plain.js.add_stream(name=stream, subjects=[f"{root}.tasks", f"{root}.answers.*"]))
    for suffix, subject in (("", "tasks"), (f"_{agent_id}", f"answers.{agent_id}")):
        options = {"filter_subject": f"{root}.{subject}", "ack_wait": ack_wait}
        plain.call(plain.js.add_consumer(stream, durable_name=f"bonnie-{name}{suffix}", **options))


def as_bytes(payload):
    return payload if isinstance(payload, bytes) else json.dumps(payload).encode()


def take(heard):
    """The next message of a `listen` queue, as JSON."""
    return json.loads(heard.get(timeout=30).data)


def task(task_id="t", text="hi"):
    return {"version": 1, "task_id": task_id, "text": text}


def answer(asked, **fields):
    names = {name: asked[name] for name in ("version", "run_id", "agent_id", "task_id")}
    response = {"tool_call_id": asked["suspend"]["tool_call_id"], "responses": [{"text": "Second"}]}
    return names | {"message_id": "m1"} | response | fields


def target(report, **fields):
    return {"version": 1} | {name: report[name] for name in IDS} | fields
