"""The exported manifests, by themselves and before a real API server."""

import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import time
from itertools import pairwise

import pytest
import yaml
from support import skips
from support.kubelet import expanded
from support.servers import eventually

from tokenmill.cli import build
from tokenmill.errors import SettingsError
from tokenmill.fleet.kubernetes import export
from tokenmill.fleet.submit import FleetFile
from tokenmill.settings.fleet import Fleet

FLEET = """
name: prod
kubernetes: {namespace: llm, volume: {size: 1TiB, storage_class: shared}}
hardware:
  cpu:
  h100: {gpu: h100, gpus: 2, node_selector: {pool: h100}, tolerations: [{key: nvidia.com/gpu, operator: Exists}]}
  claimed: {gpu: h100, device_class: gpu.nvidia.com, device_selectors: "device.driver == 'gpu.nvidia.com'"}
deployments:
  small:
    model: TINY
    selector: cpu
    settings: {chat_template: chat.jinja}
    resources: {cpus: 2, memory: 2GiB}
    replicas: {min: 0, max: 4}
    autoscale: {kv: 70%, queue: 2}
    prefill: {selector: cpu, replicas: 1-2}
  other: {model: TINY, engine: vllm, image: vllm, selector: h100, replicas: 2, secrets: {HUB: {env: HUB_TOKEN}}}
  claims: {model: TINY, engine: sglang, image: sglang, selector: claimed}
  wide: {model: TINY, selector: h100, parallel: {pipeline: 2, tensor: 2, nodes: 2}, start_timeout: 1h}
  hosted: {endpoints: "https://api.example.com", api_key: {file: keys/hosted.txt}}
services:
  chat: {deployments: {small: 9, other: 1}, fallback: spare}
  spare: {deployments: [hosted, claims, wide]}
"""
POOL = """
kubernetes: {front: pool, parent: edge/public}
deployments:
  a: {model: TINY, replicas: 1-3}
  b: {model: TINY, engine: sglang, image: sglang}
services:
  chat: {deployments: {a: 3, b: 1}, aliases: default}
  code: {deployments: b}
"""
CUSTOM = {"LeaderWorkerSet", "ScaledObject", "ServiceMonitor", "InferencePool", "HTTPRoute"}


@pytest.fixture
def exported(tmp_path, tiny):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")

    def make(text, cluster=None):
        (tmp_path / "fleet.yaml").write_text(text.replace("TINY", str(tiny)))
        manifests, _ = export(FleetFile.read(tmp_path / "fleet.yaml"), cluster)
        return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(manifests)}

    return make


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def test_pods_have_their_gpus_probes_and_secrets_and_an_update_cannot_wait_for_its_own_gpu(exported):
    objects = exported(FLEET)
    other, claims = pod(objects, "prod-other"), pod(objects, "prod-claims")
    [engine] = other["containers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert (other["nodeSelector"], other["tolerations"][0]["key"]) == ({"pool": "h100"}, "nvidia.com/gpu")
    references = {
        each["name"]: each["valueFrom"]["secretKeyRef"]["key"] for each in engine["env"] if "value" not in each
    }
    assert references == {"VLLM_API_KEY": "replica-key", "HUB": "HUB_TOKEN"}
    assert objects["Deployment", "prod-other"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert objects["Deployment", "prod-small"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert "replicas" not in objects["Deployment", "prod-small"]["spec"]
    assert claims["resourceClaims"][0]["resourceClaimTemplateName"] == "prod-claims"
    assert "limits" not in claims["containers"][0]["resources"]
    group = objects["LeaderWorkerSet", "prod-wide"]["spec"]["leaderWorkerTemplate"]
    [leader] = group["leaderTemplate"]["spec"]["containers"]
    assert (group["size"], leader["resources"]["limits"]) == (2, {"nvidia.com/gpu": "2"})
    assert leader["startupProbe"]["periodSeconds"] * leader["startupProbe"]["failureThreshold"] == 3600


def test_every_reference_leads_somewhere_and_our_commands_are_ones_that_we_take(exported, monkeypatch):
    objects = exported(FLEET)
    templates = [each["spec"]["template"] for (kind, _), each in objects.items() if kind == "Deployment"]
    templates.append(objects["LeaderWorkerSet", "prod-wide"]["spec"]["leaderWorkerTemplate"]["leaderTemplate"])
    config = Fleet.model_validate(yaml.safe_load(objects["ConfigMap", "prod-gateway"]["data"]["fleet.yaml"]))
    assert config.name == "prod"
    assert str(config.deployments["hosted"].api_key.file) == "/etc/tokenmill/secrets/hosted.txt"
    for own in filter(lambda each: each.dns, config.deployments.values()):
        selector = objects["Service", own.dns.removeprefix("http://").removesuffix(":8000")]["spec"]["selector"]
        assert sum(selector.items() <= each["metadata"]["labels"].items() for each in templates) == 1
    for volume in (volume for each in templates for volume in each["spec"]["volumes"]):
        if claim := volume.get("persistentVolumeClaim"):
            assert ("PersistentVolumeClaim", claim["claimName"]) in objects
        elif files := volume.get("configMap"):
            assert ("ConfigMap", files["name"]) in objects

    served = []
    monkeypatch.setattr("tokenmill.server.start.serve", lambda settings, _: served.append(settings))
    monkeypatch.setenv("TOKENMILL_KV_TRANSFER_KEY", "k" * 16)
    monkeypatch.setenv("TOKENMILL_API_KEY", "k")
    for command in (each["spec"]["containers"][0]["command"] for each in templates):
        if "tokenmill" in command[1:]:
            # A file that exists stands in for the pod's mounted ones.
            words = [__file__ if word.startswith("/etc/tokenmill/files/") else word for word in command]
            build()(words[words.index("tokenmill") + 1 :], standalone_mode=False)
    assert [(each.role, each.host, each.ranks) for each in served] == [
        ("decode", "0.0.0.0", 1),
        ("prefill", "0.0.0.0", 1),
        (None, "0.0.0.0", 4),
    ]


@pytest.mark.parametrize(
    ("engine", "signal", "metrics"),
    [
        ("tokenmill", "in_flight", ["vllm:num_requests_running", "vllm:num_requests_waiting"]),
        ("vllm", "rate", ["vllm:request_success_total"]),
        ("sglang", "kv", ["sglang:token_usage"]),
        ("sglang", "rate", ["sglang:num_requests_total"]),
        ("llama.cpp", "queue", ["llamacpp:requests_deferred"]),
        ("llama.cpp", "kv", None),
        ("llama.cpp", "rate", None),
    ],
)
def test_with_no_gateway_a_pool_scales_by_its_engines_own_metrics(exported, engine, signal, metrics):
    model = "/weights/absent.gguf" if engine == "llama.cpp" else "TINY"
    own = f"model: {model}, engine: {engine}, image: x, replicas: 1-3, autoscale: {{{signal}: 0.5}}"
    text = f"kubernetes: {{front: pool, parent: edge/public}}\ndeployments:\n  a: {{{own}}}"
    if not metrics:
        with pytest.raises(SettingsError, match=f"autoscale.{signal} has no metric in this engine"):
            exported(text)
        return
    [trigger] = next(each for (kind, _), each in exported(text).items() if kind == "ScaledObject")["spec"]["triggers"]
    assert re.findall(r"\w+:\w+", trigger["metadata"]["query"]) == metrics


def test_the_autoscalers_queries_have_no_value_without_metrics_and_wake_it_from_zero(exported, tmp_path):
    if not shutil.which("promtool"):
        pytest.skip("it needs Prometheus")
    triggers = exported(FLEET)["ScaledObject", "prod-small"]["spec"]["triggers"]
    queries = {each["name"]: each["metadata"]["query"] for each in triggers}
    labels = 'namespace="llm",service="prod-gateway",deployment="small"'

    def case(series, expected):
        given = [{"series": f"tokenmill:{name}{labels}}}", "values": f"{value}+0x20"} for name, value in series.items()]
        tests = [
            {"expr": queries[name], "eval_time": "4m", "exp_samples": [{"value": value}] * (value is not None)}
            for name, value in expected.items()
        ]
        return {"interval": "15s", "input_series": given, "promql_expr_test": tests}

    idle = {"gateway_arrivals_total{": 5, "gateway_queued_requests{": 0}
    up = idle | {'gateway_replica_healthy{replica="a",': 1, 'gateway_replica_in_flight{replica="a",': 3}
    both = {f'backend_kv_usage{{replica="a",pod="{each}",': 0.5 for each in "xy"} | {'backend_waiting{replica="a",': 2}
    cases = [
        case({}, dict.fromkeys(queries)),
        case(idle, dict.fromkeys(queries, 0)),
        case(idle | {"gateway_queued_requests{": 1}, {"in-flight": 1}),
        case(up, {"in-flight": 3, "kv": None, "queue": None}),
        case(up | both, {"kv": 0.5, "queue": 2}),
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"tests": cases}))
    done = subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_behind_an_inference_pool_replicas_answer_to_their_services_names(exported):
    objects = exported(POOL)
    route = objects["HTTPRoute", "fleet-routes-1"]["spec"]
    assert route["parentRefs"] == [{"name": "public", "namespace": "edge"}]
    assert [(each["name"], each["weight"]) for each in route["rules"][0]["backendRefs"]] == [
        ("fleet-a", 3),
        ("fleet-b", 1),
    ]
    assert [each["headers"][0]["value"] for each in route["rules"][0]["matches"]] == ["chat", "default"]
    assert route["rules"][0]["timeouts"]["request"] == "0s"
    assert "--served-model-name chat --served-model-name default" in " ".join(
        pod(objects, "fleet-a")["containers"][0]["command"]
    )
    assert "--api-key" not in pod(objects, "fleet-b")["containers"][0]["command"]
    assert ("Deployment", "fleet-gateway") not in objects


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (POOL.replace("1-3", "0-3"), "line 4: deployments.a.replicas: needs our gateway"),
        (POOL + "callers: {default: {concurrency: 2}}", "callers: needs our gateway"),
        (POOL.replace(", image: sglang", ""), "needs image"),
        ("deployments: {gateway: {model: TINY}}", "Two objects would be"),
        ("clusters: {a: kubernetes, b: kubernetes}\ndeployments: {m: {model: TINY}}", "Give --cluster"),
    ],
)
def test_what_could_not_work_there_is_refused(exported, text, words):
    with pytest.raises(SettingsError, match=words):
        exported(text)


def test_a_model_that_only_the_cluster_has_is_taken_on_trust(exported):
    text = "hardware: {a: {gpu: l4}}\ndeployments:\n  m: {model: /weights/absent}\n"
    objects = exported(text + "  n: {model: /weights/absent.gguf, engine: llama.cpp, image: llama}")
    ours, theirs = (" ".join(pod(objects, name)["containers"][0]["command"]) for name in ("fleet-m", "fleet-n"))
    assert "--device cuda" in ours
    assert "llama-server --model /weights/absent.gguf" in theirs


def test_requests_are_held_for_a_whole_start_only_by_a_pool_that_scales_to_zero(exported):
    text = "deployments:\n  awake: {model: TINY, replicas: 1-2, start_timeout: 10m}\n"
    objects = exported(text + "  asleep: {model: TINY, replicas: 0-2, start_timeout: 10m}")
    config = Fleet.model_validate(yaml.safe_load(objects["ConfigMap", "fleet-gateway"]["data"]["fleet.yaml"]))
    assert {name: each.hold for name, each in config.deployments.items()} == {"awake": 60, "asleep": 600}


def test_across_nodes_each_rank_gets_its_share_of_the_kv_and_one_nodes_memory_is_no_ceiling(exported):
    text = "deployments:\n  one: {model: TINY, parallel: {pipeline: 2}, resources: {memory: 4GiB}}\n"
    objects = exported(text + "  two: {model: TINY, parallel: {pipeline: 2, nodes: 2}, resources: {memory: 2GiB}}")
    leader = objects["LeaderWorkerSet", "fleet-two"]["spec"]["leaderWorkerTemplate"]["leaderTemplate"]["spec"]
    one, two = (dict(pairwise(each["containers"][0]["command"])) for each in (pod(objects, "fleet-one"), leader))
    assert int(two["--kv-cache-memory-bytes"]) == int(one["--kv-cache-memory-bytes"]) // 2
    assert (one["--max-memory-bytes"], two.get("--max-memory-bytes")) == (str(4 << 30), None)


def test_across_nodes_a_pod_asks_for_all_the_kv_that_settings_give_its_rank(exported):
    own = "model: TINY, parallel: {pipeline: 2, nodes: 2}, settings: {kv_cache_memory_bytes: 8GiB}"
    group = exported(f"deployments: {{m: {{{own}}}}}")["LeaderWorkerSet", "fleet-m"]["spec"]["leaderWorkerTemplate"]
    [leader] = group["leaderTemplate"]["spec"]["containers"]
    assert dict(pairwise(leader["command"]))["--kv-cache-memory-bytes"] == str(8 << 30)
    assert 8 << 10 < int(leader["resources"]["requests"]["memory"].removesuffix("Mi")) < 16 << 10
    with pytest.raises(SettingsError, match=r"for each of 2 ranks, and their 16.* GiB does not fit"):
        exported(f"deployments: {{m: {{{own}, resources: {{memory: 4GiB}}}}}}")


def test_llama_cpp_is_also_looked_for_where_its_own_image_has_it(exported, tmp_path):
    objects = exported("deployments: {m: {model: /weights/a b.gguf, engine: llama.cpp, image: llama}}")
    (stand_in := tmp_path / "llama-server").write_text('#!/bin/sh\nprintf "%s\\n" "$PATH" "$LD_LIBRARY_PATH" "$@"')
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/bin", "LD_LIBRARY_PATH": "/cuda"}
    command = [expanded(word, env) for word in pod(objects, "fleet-m")["containers"][0]["command"]]
    said = subprocess.check_output(command, env=env, text=True)
    assert said.splitlines()[:4] == [f"{tmp_path}:/bin:/app", "/app:/cuda", "--model", "/weights/a b.gguf"]


def test_engines_of_two_users_share_no_cache_and_a_budget_covers_a_groups_workers(exported):
    objects = exported(FLEET)
    caches = [pod(objects, name)["containers"][0]["env"][0]["value"] for name in ("prod-small", "prod-other")]
    assert caches == ["/weights", "/weights/vllm"]
    [wanted] = objects["PodDisruptionBudget", "prod-wide"]["spec"]["selector"]["matchExpressions"]
    worker = objects["LeaderWorkerSet", "prod-wide"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    assert worker["metadata"]["labels"][wanted["key"]] in wanted["values"]


def test_a_cluster_gets_only_the_deployments_that_may_run_on_it(exported):
    text = "clusters: {a: kubernetes, b: kubernetes}\n"
    text += "deployments: {m: {model: TINY, selector: {clusters: b}}, n: {model: TINY}}"
    assert {name for kind, name in exported(text, "a") if kind == "Deployment"} == {"fleet-n", "fleet-gateway"}


@pytest.fixture
def kubectl(tmp_path):
    """Of an API server in a network namespace that leads nowhere."""
    if not all(map(shutil.which, ("kube-apiserver", "kubectl", "etcd", "openssl", "ip"))):
        reason = "it needs kube-apiserver, kubectl and etcd"
        # CI takes them from conda-forge, which has few packages for Arm.
        pytest.skip(skips.expected(reason) if platform.machine() == "aarch64" else reason)
    if subprocess.run(["ip", "netns", "add", name := f"tm{os.getpid()}k"], capture_output=True).returncode:
        pytest.skip(skips.expected("this user may not make network namespaces"))
    inside = ["ip", "netns", "exec", name]

    def run(*arguments, given=None):
        own = [
            "--server=https://127.0.0.1:6443",
            "--insecure-skip-tls-verify",
            "--token=test",
            f"--cache-dir={tmp_path}",
        ]
        return subprocess.run([*inside, "kubectl", *own, *arguments], input=given, capture_output=True, text=True)

    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, ["ip", "netns", "delete", name])
        subprocess.run([*inside, "ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["openssl", "genrsa", "-out", tmp_path / "sa.key", "2048"], check=True, capture_output=True)
        (tmp_path / "tokens.csv").write_text("test,admin,1,system:masters\n")
        flags = {"etcd-servers": "http://127.0.0.1:2379", "cert-dir": "certs", "token-auth-file": "tokens.csv"}
        flags |= {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"}
        flags |= {"service-cluster-ip-range": "10.96.0.0/24", "service-account-issuer": "https://localhost"}
        flags |= {"service-account-key-file": "sa.key", "service-account-signing-key-file": "sa.key"}
        # etcd asks to be told that Arm will do.
        env, log = os.environ | {"ETCD_UNSUPPORTED_ARCH": "arm64"}, stack.enter_context((tmp_path / "log").open("w"))
        for command in (["etcd"], ["kube-apiserver", *(f"--{flag}={value}" for flag, value in flags.items())]):
            process = stack.enter_context(subprocess.Popen([*inside, *command], cwd=tmp_path, env=env, stderr=log))
            stack.callback(process.kill)
        eventually(lambda: time.sleep(0.5) or not run("get", "--raw", "/readyz").returncode, 120)
        yield run


TEXTS = ["1e-5", "y", "N", "08", "0o17", "1_000", "+.5", "2026-01-01", "~", "", " a ", "a: b", "#a"]
TEXTS += ["é\u2028", "a\n b\n", "pa$$word", "$(V0)", "$$(V0)", "$", "$$$", "${HOME}"]


def manifests_with_texts(folder):
    deployment = {"engine": "other", "image": "x", "command": ["run", "{port}", *filter(None, TEXTS)]}
    deployment["env"] = {f"V{index}": text for index, text in enumerate(TEXTS)}
    hardware = {"cpu": {"node_selector": {"y": "08"}}}
    fleet = {"hardware": hardware, "deployments": {"m": deployment}}
    (folder / "fleet.yaml").write_text(yaml.safe_dump(fleet, default_style='"'))
    return export(FleetFile.read(folder / "fleet.yaml"), None)[0]


def check_texts(deployment):
    spec = deployment["spec"]["template"]["spec"]
    [container] = spec["containers"]
    env = {}
    for each in container["env"]:
        env[each["name"]] = expanded(each.get("value", ""), env)
    assert [env[f"V{index}"] for index in range(len(TEXTS))] == TEXTS
    assert [expanded(word, env) for word in container["command"][2:]] == list(filter(None, TEXTS))
    assert spec["nodeSelector"] == {"y": "08"}


def test_text_reaches_the_process_as_it_was_written(tmp_path):
    manifests = manifests_with_texts(tmp_path)
    assert all(f'value: "{text}"' in manifests for text in ("1e-5", "y", "08"))
    check_texts(next(each for each in yaml.safe_load_all(manifests) if each["kind"] == "Deployment"))


def test_a_real_api_server_reads_that_text_as_text(tmp_path, kubectl):
    kubectl("apply", "-f", "-", given=manifests_with_texts(tmp_path))
    stored = kubectl("get", "deployment", "fleet-m", "-o", "json")
    assert stored.returncode == 0, stored.stderr
    check_texts(json.loads(stored.stdout))


def test_a_real_api_server_accepts_the_built_in_kinds(exported, kubectl):
    def apply(objects):
        return kubectl(
            "apply", "--validate=strict", "--warnings-as-errors", "-f", "-", given=yaml.safe_dump_all(objects)
        )

    objects = exported(FLEET) | exported(POOL)
    built_in = [each for (kind, _), each in objects.items() if kind not in CUSTOM]
    # A LeaderWorkerSet's own controller is absent, but its pods are ordinary ones.
    for part, template in objects["LeaderWorkerSet", "prod-wide"]["spec"]["leaderWorkerTemplate"].items():
        if part.endswith("Template"):
            built_in.append(
                {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": part.lower()}, "template": template}
            )
    kubectl("create", "namespace", "llm")
    done = apply(built_in)
    assert (done.returncode, done.stdout.count(" created")) == (0, len(built_in)), done.stderr
    assert {each["kind"] for each in built_in} >= {"ResourceClaimTemplate", "NetworkPolicy", "PodDisruptionBudget"}
    pod(objects, "prod-other")["containers"][0]["resources"] = {"requests": {"nvidia.com/gpu": "1"}}
    assert apply([objects["Deployment", "prod-other"]]).returncode == 1
