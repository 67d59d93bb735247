"""Counts in a label by compare-and-set, while a watch checks that it sees each value once and in order.

    weft dev --dcs 3
    python3 examples/python/counter.py 1000    # in a second terminal
    weft dev kill a                            # in a third, while it counts

The label is `count`, on the secret `counter` of the project `default`. Ctrl-C ends the count early.
"""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from queue import Empty, Queue

from weft_client import Client, Event, Gateways, Record

SECRETS = "projects/default/secrets"
NAME = "counter"


def connect(dev: Path) -> Client:
    dcs = json.loads((dev / "dev.json").read_text())["dcs"]
    gateways = Gateways(dns_servers=[dc["address"] for dc in dcs], dns_port=7053)
    return Client(gateways, (dev / "admin.token").read_text().strip(), dev / "ca.pem")


def count_of(record: Record) -> int:
    return int(record["labels"]["count"])


def increment(record: Record) -> None:
    record["labels"]["count"] = str(count_of(record) + 1)


def observe(events: Iterator[Event], seen: Queue[int]) -> None:
    for event in events:
        for record in event.records:
            if record["name"] == NAME:
                seen.put(count_of(record))


def expect(seen: Queue[int], wanted: int) -> None:
    try:
        value = seen.get(timeout=60)
    except Empty:
        sys.exit(f"the watch did not see {wanted}")
    if value != wanted:
        sys.exit(f"the watch saw {value} in place of {wanted}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("n", type=int, help="how many increments")
    parser.add_argument("--dir", type=Path, default=Path.home() / ".local/state/weft/dev", help="as for `weft dev`")
    args = parser.parse_args()

    weft = connect(args.dir)
    weft.put(f"{SECRETS}/{NAME}", {"spec": {"data": {}}, "labels": {"count": "0"}})
    seen: Queue[int] = Queue()
    threading.Thread(target=observe, args=(weft.watch(SECRETS), seen), daemon=True).start()
    expect(seen, 0)

    # An increment that is under way at Ctrl-C is finished, so that its outcome is known.
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    done = 0
    while done < args.n and not interrupted.is_set():
        value = count_of(weft.update(f"{SECRETS}/{NAME}", increment))
        done += 1
        if value != done:
            sys.exit(f"increment {done} left the counter at {value}")
        print(value, flush=True)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for wanted in range(1, done + 1):
        expect(seen, wanted)
    print(f"{done} increments, each seen once and in order")


if __name__ == "__main__":
    main()
