"""Runs a program as two JAX hosts, which meet on the loopback."""

import os
import socket
import subprocess
import sys


def run_on_two_hosts(arguments, *, devices):
    """Each host's output. `arguments(address, host)` gives Python's arguments, and each host has so many `devices`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    commands = [[sys.executable, *arguments(address, host)] for host in "01"]
    hosts = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    return outputs
