"""A Weft client that rides out the loss of a DC: steps 1 to 8 of docs/clients.md.

It needs Python 3.10 and dnspython 2.4, or later. With `weft dev --dcs 3` running:

    dev = Path.home() / ".local/state/weft/dev"
    gateways = Gateways(dns_servers=["127.0.0.1", "127.0.0.2", "127.0.0.3"], dns_port=7053)
    weft = Client(gateways, (dev / "admin.token").read_text().strip(), dev / "ca.pem")
    weft.put("flavors/medium", {"spec": {"vcpu": 2, "ram": "4Gi"}})
    for event in weft.watch("flavors"):
        print(event.type, [record["name"] for record in event.records])

counter.py is a whole program. Threads may share a client. Each attempt opens its own connection.
"""

import json
import math
import random
import socket
import ssl
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

from dns.exception import DNSException
from dns.resolver import NXDOMAIN, NoAnswer, Resolver

Record = dict[str, Any]
Headers = dict[str, str]

CONNECT_SECONDS, READ_SECONDS, WRITE_SECONDS, WATCH_SECONDS = 2, 3, 6, 5
SHUN_SECONDS = 30
DNS_RETRY_SECONDS = 5
BROKEN = (OSError, HTTPException)
NOT_FOUND = (DNSException, LookupError)


class WeftError(Exception):
    """An error from the API. `code` is one of those in docs/api.md."""

    def __init__(self, status: int, body: bytes) -> None:
        try:
            problem = json.loads(body)
        except ValueError:
            problem = {}
        self.status = status
        self.code: str = problem.get("code", "unknown")
        self.errors: list[dict[str, str]] = problem.get("errors", [])
        super().__init__(f"{status} {self.code}: {problem.get('detail', body[:200])}")


class Unreachable(Exception):
    """No gateway gave an answer before the deadline. A write may have been applied."""


class Target(NamedTuple):
    name: str
    address: str
    port: int


class Answer(NamedTuple):
    body: Record
    etag: str | None
    stale: bool


class Event(NamedTuple):
    """A `list` holds every record, and replaces what you knew. A `put` or `delete` holds one."""

    type: Literal["list", "put", "delete"]
    records: list[Record]


class Gateways:
    """Finds the gateways, and remembers which have failed."""

    def __init__(self, zone: str = "weft.internal", dns_servers: Sequence[str] = (), dns_port: int = 53) -> None:
        self._zone = zone
        self._resolver = Resolver(configure=not dns_servers)
        self._resolver.port, self._resolver.timeout = dns_port, 1
        if dns_servers:
            self._resolver.nameservers = list(dns_servers)
        self._lock = threading.Lock()
        self._found: list[tuple[int, int, Target]] = []
        self._expires = 0.0
        self._shunned_until: dict[Target, float] = {}

    def in_order(self) -> list[Target]:
        with self._lock:
            if time.monotonic() >= self._expires:
                try:
                    self._found, ttl = self._look_up()
                except NOT_FOUND:
                    if not self._found:
                        raise
                    ttl = DNS_RETRY_SECONDS
                self._expires = time.monotonic() + ttl
            now = time.monotonic()
            # Sorting by an exponential draw picks each next target in proportion to its weight.
            ranked = sorted(
                (self._shunned_until.get(target, 0) > now, priority, random.expovariate(weight or 1e-3), target)
                for priority, weight, target in self._found
            )
        return [target for *_, target in ranked]

    def failed(self, target: Target) -> None:
        self._shunned_until[target] = time.monotonic() + SHUN_SECONDS

    def _look_up(self) -> tuple[list[tuple[int, int, Target]], int]:
        try:
            answer = self._resolver.resolve(f"_weft._tcp.{self._zone}.", "SRV")
        except (NXDOMAIN, NoAnswer):
            return [(0, 0, target) for target in self._targets(f"api.{self._zone}.", 7443)], DNS_RETRY_SECONDS
        # Ask the server that answered first from now on, or a dead one delays every lookup.
        self._resolver.nameservers = sorted(self._resolver.nameservers, key=lambda s: s != answer.nameserver)
        found: list[tuple[int, int, Target]] = []
        for srv in answer:
            with suppress(DNSException):
                found += [(srv.priority, srv.weight, target) for target in self._targets(str(srv.target), srv.port)]
        if not found:
            raise LookupError("no SRV target has an address")
        return found, answer.ttl

    def _targets(self, name: str, port: int) -> list[Target]:
        return [Target(name.rstrip("."), address, port) for address in self._resolver.resolve_name(name).addresses()]


class Client:
    """Paths are those under /api/v1/. A call keeps trying for `deadline` seconds."""

    def __init__(self, gateways: Gateways, token: str, ca_file: Path | None = None, deadline: float = 60) -> None:
        self.token = token
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._gateways = gateways
        self._deadline = deadline
        self._lock = threading.Lock()
        self._revision = 0

    def get(self, path: str) -> Answer:
        return self._call("GET", path, {}, None, READ_SECONDS)

    def put(self, path: str, record: Record, if_match: str | None = None) -> Answer:
        return self.write("PUT", path, record, {"If-Match": if_match} if if_match else {})

    def write(
        self, method: str, path: str, body: Record | None, headers: Headers, seconds: float = WRITE_SECONDS
    ) -> Answer:
        """Applies a PUT, POST or DELETE at most once. Give it 28 `seconds` if it names an image in a registry."""
        keyed = {"Idempotency-Key": str(uuid.uuid4()), "Weft-Idempotency-Seconds": "3600", **headers}
        return self._call(method, path, keyed, None if body is None else json.dumps(body).encode(), seconds)

    def update(self, path: str, edit: Callable[[Record], None]) -> Record:
        """Reads, edits in place and writes back with compare-and-set, until it wins."""
        while True:
            record, etag, _ = self.get(path)
            edit(record)
            try:
                return self.put(path, record, if_match=etag).body
            except WeftError as error:
                if error.status != 412:
                    raise

    def list_all(self, path: str, limit: int = 1000) -> tuple[list[Record], str]:
        """Returns every page's records, and the first page's revision, from which a watch misses nothing."""
        page = self.get(f"{path}?limit={limit}").body
        records, revision = page["items"], page["revision"]
        while "next" in page:
            page = self.get(f"{path}?{urlencode({'limit': limit, 'after': page['next']})}").body
            records += page["items"]
        return records, revision

    def watch(self, path: str, limit: int = 1000) -> Iterator[Event]:
        """Yields a `list`, then each change once. Another `list` follows a gap too long to resume."""
        while True:
            records, revision = self.list_all(path, limit)
            listed = {(r.get("project"), r["name"]): int(r["revision"]) for r in records}
            yield Event("list", records)
            try:
                for change, record in self._changes(path, revision):
                    # A later page may already hold this change.
                    if int(record["revision"]) > listed.get((record.get("project"), record["name"]), 0):
                        yield Event(change, [record])
            except WeftError as error:
                if error.status != 410:
                    raise

    def _changes(self, path: str, last_id: str) -> Iterator[tuple[Literal["put", "delete"], Record]]:
        while True:
            headers = {"Last-Event-ID": last_id}
            target, stream, _ = self._ask("GET", f"{path}?watch=true", headers, None, WATCH_SECONDS, stream=True)
            leave_at = time.monotonic() + WATCH_SECONDS if "Weft-Stale" in stream.headers else math.inf
            with closing(stream), suppress(*BROKEN):
                for fields in _server_sent_events(stream):
                    last_id = fields.get("id", last_id)
                    if fields.get("event") in ("put", "delete"):
                        yield "put" if fields["event"] == "put" else "delete", json.loads(fields["data"])
                    if time.monotonic() > leave_at:
                        break
            self._gateways.failed(target)
            _pause()

    def _call(self, method: str, path: str, headers: Headers, body: bytes | None, seconds: float) -> Answer:
        _, response, data = self._ask(method, path, headers, body, seconds)
        return Answer(json.loads(data or "{}"), response.getheader("ETag"), "Weft-Stale" in response.headers)

    def _ask(
        self, method: str, path: str, headers: Headers, body: bytes | None, seconds: float, stream: bool = False
    ) -> tuple[Target, HTTPResponse, bytes]:
        """Goes round the gateways until one answers. With `stream`, a success is left unread."""
        give_up = time.monotonic() + self._deadline
        failure: Exception | None = None
        while time.monotonic() < give_up:
            try:
                targets = self._gateways.in_order()
            except NOT_FOUND as error:
                targets, failure = [], error
            answers: list[tuple[float, Target, HTTPResponse, bytes]] = []
            for target in targets:
                try:
                    response = self._send(target, method, path, headers, body, seconds)
                    data = b"" if stream and response.status == 200 else response.read()
                    if response.status == 503:
                        raise WeftError(503, data)
                except (*BROKEN, WeftError) as error:
                    self._gateways.failed(target)
                    failure = error
                    continue
                answers.append((float(response.getheader("Weft-Stale", -1)), target, response, data))
                if "Weft-Stale" not in response.headers:
                    break
                self._gateways.failed(target)
            if answers:
                (_, target, response, data), *staler = sorted(answers, key=lambda answer: answer[0])
                for _, _, unused, _ in staler:
                    unused.close()
                if response.status >= 400:
                    raise WeftError(response.status, data)
                return target, response, data
            _pause()
        raise Unreachable(f"{method} {path} had no answer in {self._deadline} s: {failure}") from failure

    def _send(
        self, target: Target, method: str, path: str, headers: Headers, body: bytes | None, seconds: float
    ) -> HTTPResponse:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json", **headers}
        if self._revision:
            headers["Weft-Min-Revision"] = str(self._revision)
        # The response keeps the socket open until it is read to its end, or closed.
        with (
            socket.create_connection((target.address, target.port), CONNECT_SECONDS) as plain,
            self._tls.wrap_socket(plain, server_hostname=target.name) as secure,
        ):
            secure.settimeout(seconds)
            connection = HTTPConnection(target.name, target.port)
            connection.sock = secure
            connection.request(method, f"/api/v1/{path}", body, {**headers, "Connection": "close"})
            response = connection.getresponse()
        with self._lock:
            self._revision = max(self._revision, int(response.getheader("Weft-Revision", 0)))
        return response


def _server_sent_events(stream: HTTPResponse) -> Iterator[dict[str, str]]:
    """Yields the fields of each whole event: one that is cut off has no blank line after it."""
    fields: dict[str, str] = {}
    for line in stream:
        if line == b"\n":
            yield fields
            fields = {}
        elif line.endswith(b"\n"):
            name, _, value = line[:-1].decode().partition(":")
            fields[name] = value.removeprefix(" ")


def _pause() -> None:
    time.sleep(random.uniform(0.05, 0.5))
