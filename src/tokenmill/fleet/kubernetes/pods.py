"""The pods of one pool."""

import hashlib
import itertools
import math
from pathlib import Path

from tokenmill.errors import FileError
from tokenmill.fleet.engines import FILE_FLAGS, REPLICA_KEY_VARIABLE, TRANSFER_KEY, key_variables
from tokenmill.fleet.kubernetes.site import (
    ENGINE_PORT,
    LEAVING_SECONDS,
    NON_ROOT,
    UNPRIVILEGED,
    ExportedPool,
    Json,
    Site,
    pod_security,
    quantity,
)
from tokenmill.fleet.kubernetes.text import literal
from tokenmill.fleet.shims import shims_in
from tokenmill.settings.generation import is_jinja
from tokenmill.settings.managed import PLACEHOLDER

FAMILY = "tokenmill/deployment"
_WEIGHTS = "/weights"
_FILES = "/etc/tokenmill/files"
_PROBE_PERIOD_S = 10
# In a shell, since a pod's `env` cannot add to the image's own PYTHONPATH.
_WITH_SHIMS = f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}{_FILES}"; exec "$@"'
_RAY = "--disable-usage-stats"
# Without that file, the head asks clouds' metadata services where it is.
_RAY_HEAD = f"""echo '{{}}' > ~/ray_bootstrap_config.yaml
ray start --head --port=6379 --include-dashboard=false {_RAY} || exit
until python -c 'import os, ray; ray.init("auto"); exit(len(ray.nodes()) < int(os.environ["LWS_GROUP_SIZE"]))'
do sleep 5; done
exec "$@"
"""
_RAY_WORKER = f'until ray start --address="$LWS_LEADER_ADDRESS:6379" --block {_RAY}; do sleep 5; done'


def files_of(pool: ExportedPool) -> dict[str, str]:
    """The text of each file in its ConfigMap, by name."""
    return _named_files(pool) | {path.name: path.read_text() for path in shims_in(pool.form.argv)}


def _named_files(pool: ExportedPool) -> dict[str, str]:
    """The text of each small file that its settings name, by flag."""
    argv = pool.form.argv
    files = {}
    for flag, value in itertools.pairwise(argv):
        if is_jinja(value):
            continue
        path = Path(pool.spec.folder) / value
        try:
            # Another engine may take a template's text, or know a name.
            if flag in FILE_FLAGS and (pool.declared.is_ours or (len(value) < 256 and path.is_file())):
                files[flag[2:]] = path.read_text()
        except (OSError, UnicodeError) as error:
            raise FileError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}.") from None
    return files


def _is_fetched(pool: ExportedPool) -> bool:
    """By our image, before the engine starts."""
    return bool(pool.spec.commit) and any("{weights}" in word for word in pool.form.argv)


def _command(site: Site, pool: ExportedPool) -> list[str]:
    argv = list(pool.form.argv)
    spec = pool.spec
    for name in _named_files(pool):
        argv[argv.index(f"--{name}") + 1] = f"{_FILES}/{name}"
    if pool.declared.is_ours and "--drain-timeout" not in argv:
        argv += ["--drain-timeout", f"{pool.declared.drain:g}"]
    if pool.declared.is_ours and not site.has_gateway:
        argv.append("--allow-unauthenticated")
    if shims_in(argv):
        argv = ["sh", "-c", _WITH_SHIMS, "sh", *argv]
    # Its own image has it outside PATH.
    if pool.declared.runs == "llama.cpp" and not pool.declared.command:
        argv = ["sh", "-c", 'export PATH="$PATH:/app" LD_LIBRARY_PATH="/app:$LD_LIBRARY_PATH"; exec "$@"', "sh", *argv]
    values = {"host": "0.0.0.0", "port": str(ENGINE_PORT), "python": "python3"}
    if spec.commit:
        values["weights"] = f"{_WEIGHTS}/{spec.weights}"
    else:
        values["weights"] = spec.weights or spec.model or ""
    words = [PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word) for word in argv]
    return [literal(word).replace("{api_key}", f"$({REPLICA_KEY_VARIABLE})") for word in words]


def _across_machines(pool: ExportedPool, command: list[str], is_leader: bool) -> list[str]:
    nodes = ["--nnodes", str(pool.form.needs.nodes), "--node-rank", "$(LWS_WORKER_INDEX)"]
    if pool.declared.command:
        return command
    if pool.declared.runs == "vllm":
        command = [*command, *nodes, "--master-addr", "$(LWS_LEADER_ADDRESS)"]
        if not is_leader:
            command.append("--headless")
        return command
    if pool.declared.runs == "sglang":
        return [*command, *nodes, "--dist-init-addr", "$(LWS_LEADER_ADDRESS):29500"]
    if is_leader:
        return ["sh", "-c", _RAY_HEAD, "sh", *command]
    return ["sh", "-c", _RAY_WORKER]


def _environment(site: Site, pool: ExportedPool) -> list[Json]:
    declared = pool.declared
    uses_ray = declared.is_ours and pool.form.needs.nodes > 1
    plain = {"HF_HUB_CACHE": _WEIGHTS}
    # Another engine runs as another user, whose folders ours could not write in.
    if not declared.is_ours and not _is_fetched(pool):
        plain["HF_HUB_CACHE"] = f"{_WEIGHTS}/{declared.runs}"
    if uses_ray:
        plain["RAY_AUTH_MODE"] = "token"
    plain |= declared.env

    key_names = []
    if site.has_gateway:
        key_names += key_variables(declared)
    if "api_key" in declared.placeholders:
        key_names.append(REPLICA_KEY_VARIABLE)
    if declared.prefill:
        key_names.append(TRANSFER_KEY)
    if uses_ray:
        key_names.append("RAY_AUTH_TOKEN")
    references = {name: site.replica_key() for name in key_names}
    for name, secret in declared.secrets.items():
        references[name] = site.key_for(secret)
    return [
        *({"name": name, "value": literal(value)} for name, value in plain.items()),
        *({"name": name, "valueFrom": {"secretKeyRef": each}} for name, each in references.items()),
    ]


def _resources(pool: ExportedPool) -> Json:
    needs = pool.form.needs
    hardware = pool.hardware
    requests = {"cpu": f"{needs.cpus:g}"}
    if needs.memory:
        requests["memory"] = quantity(needs.memory)
    limits = {}
    # An estimate is no reason to be killed, so only memory that the file states is a limit.
    if pool.workers.resources.memory:
        limits["memory"] = requests["memory"]
    if needs.gpus and not hardware.device_class:
        limits[hardware.gpu_resource] = str(needs.gpus)
    resources: Json = {"requests": requests}
    if limits:
        resources["limits"] = limits
    if needs.gpus and hardware.device_class:
        resources["claims"] = [{"name": "gpus"}]
    return resources


def _probes(pool: ExportedPool) -> Json:
    def probe(period: int, seconds: float) -> Json:
        times = {"periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": max(1, math.ceil(seconds / period))}
        return {"httpGet": {"path": "/health", "port": "http"}} | times

    declared = pool.declared
    return {
        "ports": [{"name": "http", "containerPort": ENGINE_PORT}],
        "startupProbe": probe(_PROBE_PERIOD_S, declared.start_timeout),
        "readinessProbe": probe(5, 15),
        "livenessProbe": probe(_PROBE_PERIOD_S, declared.restart_after),
    }


def _volumes(site: Site, pool: ExportedPool) -> dict[str, tuple[str, Json]]:
    own = site.fleet.kubernetes.volume
    weights: Json = {"persistentVolumeClaim": {"claimName": own.claim or f"{site.name}-weights"}}
    if own.host_path:
        weights = {"hostPath": {"path": own.host_path, "type": "Directory"}}
    # Ranks talk through shared memory, of which a container has only 64 MiB.
    volumes = {"weights": (_WEIGHTS, weights), "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}})}
    if files_of(pool):
        volumes["files"] = _FILES, {"configMap": {"name": f"{site.name}-{pool.component}"}}
    return volumes


def pod_template(site: Site, pool: ExportedPool, is_leader: bool = True) -> Json:
    declared = pool.declared
    hardware = pool.hardware
    our_image = site.fleet.kubernetes.image
    command = _command(site, pool)
    volumes = _volumes(site, pool)
    drain = math.ceil(declared.drain)
    shared = {
        "env": _environment(site, pool),
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
    }
    pre_stop_s = LEAVING_SECONDS
    # Another engine may drop its requests on SIGTERM, so it gets that only once they have had their time.
    if not (declared.is_ours and is_leader):
        pre_stop_s += drain
    if pool.form.needs.nodes > 1:
        command = _across_machines(pool, command, is_leader)
    container: Json = {"name": "engine", "image": declared.image or our_image, "command": command, **shared}
    if is_leader:
        container |= _probes(pool)
    container["resources"] = _resources(pool)
    container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(pre_stop_s)]}}}
    container["securityContext"] = dict(UNPRIVILEGED)
    if declared.is_ours:
        container["securityContext"] |= NON_ROOT
    spec: Json = {"containers": [container]}
    if _is_fetched(pool):
        fetch = ["python3", "-P", "-m", "tokenmill.fleet.fetch", literal(pool.spec.model or ""), pool.spec.commit]
        security = {"securityContext": UNPRIVILEGED | NON_ROOT}
        spec["initContainers"] = [{"name": "fetch", "image": our_image, "command": fetch, **shared, **security}]
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    spec |= {
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "terminationGracePeriodSeconds": LEAVING_SECONDS + drain + 10,
        "automountServiceAccountToken": False,
        # A service named vllm would become VLLM_PORT.
        "enableServiceLinks": False,
        "securityContext": pod_security(),
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": site.labels(pool.component)}}],
    }
    if hardware.node_selector:
        spec["nodeSelector"] = hardware.node_selector
    if hardware.tolerations:
        spec["tolerations"] = hardware.tolerations
    if "claims" in container["resources"]:
        spec["resourceClaims"] = [{"name": "gpus", "resourceClaimTemplateName": f"{site.name}-{pool.component}"}]
    labels = site.labels(pool.component if is_leader else f"{pool.component}-worker") | {FAMILY: pool.deployment}
    metadata: Json = {"labels": labels}
    files = files_of(pool)
    if files:
        # So that a changed file replaces the pods.
        metadata["annotations"] = {"tokenmill/files": hashlib.sha256(repr(files).encode()).hexdigest()[:12]}
    return {"metadata": metadata, "spec": spec}
