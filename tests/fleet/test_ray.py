"""The same file, on two real Ray nodes."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from support.fleets import RunningFleet
from support.ray_nodes import HEAD, WORKER, RayNodes
from support.servers import eventually

# Until its input closes. Prints each reply's backend, or what went wrong.
LOAD = """
import json, select, sys, urllib.request
while not select.select([sys.stdin], [], [], 0.05)[0]:
    body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "stream": True, "max_tokens": 8}).encode()
    with urllib.request.urlopen(sys.argv[1] + "/v1/chat/completions", body, timeout=100) as reply:
        text = reply.read().decode()
    print(reply.headers["X-Tokenmill-Backend"] if "[DONE]" in text and '"error"' not in text else json.dumps(text))
"""


def nodes_of(fleet):
    time.sleep(0.2)
    return sorted(each.address.partition(":")[0] for each in fleet.replicas("ready"))


@pytest.mark.timeout(900)
def test_a_fleet_spreads_over_ray_nodes_is_adopted_outlives_one_and_spans_them(tmp_path, simulated, tiny):
    with RayNodes(cpus=2) as nodes, RunningFleet(tmp_path, nodes.inside(HEAD), nodes.env) as fleet:
        fleet.up(simulated(replicas=2), "--ray", "auto")
        before = fleet.status()
        assert nodes_of(fleet) == [HEAD, WORKER]
        command = [*nodes.inside(HEAD), sys.executable, "-c", LOAD, before.gateway]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as load:
            os.kill(before.controller, signal.SIGKILL)
            eventually(lambda: fleet.folder.controller() is None)
            fleet.run("up", "--ray", "auto")
            assert [each.pid for each in fleet.replicas()] == [each.pid for each in before.replicas]
            assert "Ready on" in eventually(lambda: fleet.run("logs", "chat"))
            nodes.lose(WORKER)
            eventually(lambda: nodes_of(fleet) == [HEAD, HEAD], 240)
            lines = load.communicate("")[0].splitlines()
        assert load.returncode == 0
        assert {line.partition("/")[0] for line in lines} == {"chat.v1"}

        nodes.join()
        wide = {"model": str(tiny), "parallel": {"pipeline": 2, "nodes": 2}, "resources": {"cpus": 0}}
        fleet.up(wide, "--ray", "auto")
        assert "2 stages" in fleet.run("logs", fleet.settled(1).replicas[0].id)
        fleet.run("down")

        def engines():
            time.sleep(0.2)
            commands = subprocess.run(
                ["ps", "-o", "args=", *map(str, nodes.pids(HEAD) + nodes.pids(WORKER))], capture_output=True, text=True
            )
            return [each for each in commands.stdout.splitlines() if "tokenmill." in each or "ReplicaActor" in each]

        eventually(lambda: not engines())
        assert json.loads(fleet.folder.state_file.read_text())["replicas"] == {}
