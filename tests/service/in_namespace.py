"""Run by test_quiet.py inside a private network namespace: prints listening addresses and packet counts."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.namespace_cluster import NULL_ROUTE_COMMANDS
from tests.support.service import FAST_PROXY, ServiceProcess


def count_sent_packets():
    return psutil.net_io_counters(pernic=True)["out"].packets_sent


def main(home, data):
    assert "eth0" not in psutil.net_if_addrs() and not psutil.net_connections(), "not a new namespace"
    subprocess.run(["ip", "-batch", "-"], input=NULL_ROUTE_COMMANDS, text=True, check=True)
    with ServiceProcess(Path(home), "--data-root", data) as service:
        service.read_banner()
        job = service.client.wait(
            service.client.submit(
                {
                    "data": data,
                    "space": {"name": "nsc", "max_layers": 3, "width": 4},
                    "proxy": FAST_PROXY,
                    "final": {"epochs": 0.2},
                    "budget": {"trials": 4},
                }
            ).id
        )
        sockets = psutil.net_connections()
        listening = [item.laddr.ip for item in sockets if item.status == "LISTEN" or not item.raddr]
    service_packet_count = count_sent_packets()
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("192.0.2.1", 9))
    report = {
        "state": job.state,
        "listening": listening,
        "sent": service_packet_count,
        "sent_by_control": count_sent_packets() - service_packet_count,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
