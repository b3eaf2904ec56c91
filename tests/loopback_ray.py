"""A real Ray cluster of a head and a second node, inside a network namespace that has only loopback.

    printed = run_on_cluster('''
    result = reflectrl.search("CartPole", ray=cluster.address)   # `cluster.kill_node()` kills the second node
    ''', tmp_path)

Each node has one CPU. The script runs in `folder`, in a process namespace too, so nothing outlives it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes Ray take loopback for its address without looking for a route
    "OMP_NUM_THREADS": "1",
}
# A dead node is noticed after 5 s, not half a minute.
SYSTEM_CONFIG = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 5,
}


def run_on_cluster(script, folder, timeout=240):
    """Run `script` with the name `cluster` defined, and return its stdout. Skips the test where that cannot be done."""
    import pytest

    pytest.importorskip("ray")
    unshare = UNSHARE if os.geteuid() == 0 else [*UNSHARE, "--map-root-user"]
    try:
        subprocess.run([*unshare, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"no network namespace can be made here: {getattr(error, 'stderr', error)}")
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short, since it holds sockets
        command = [*unshare, sys.executable, __file__, textwrap.dedent(script)]
        environment = os.environ | ENVIRONMENT | {"RAY_TMPDIR": scratch}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


class TwoNodes:
    def __init__(self):
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "node_ip_address": "127.0.0.1"}
        head = node | {"include_dashboard": False, "_system_config": SYSTEM_CONFIG}
        self._cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
        self._second = self._cluster.add_node(**node)
        self.address = self._cluster.address

    def node_processes(self):
        """The second node's raylet and all that it started."""
        import psutil

        raylet = psutil.Process(self._second.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def kill_node(self):
        for process in self.node_processes():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)


def _bring_up_loopback():
    import fcntl
    import socket
    import struct

    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    _bring_up_loopback()
    exec(sys.argv.pop(), {"__name__": "__main__", "cluster": TwoNodes()})
    sys.stdout.flush()
    os._exit(0)  # the namespace's other processes end with its first
