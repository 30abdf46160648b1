"""Turns a deployment as it is declared into a version: pinned, checked, sized, and with its commands."""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tokenmill.checkpoint.base import CONFIG
from tokenmill.checkpoint.folder import INDEX_FILE, Folder
from tokenmill.checkpoint.layouts import MODEL_INDEX
from tokenmill.checkpoint.source import Source
from tokenmill.checkpoint.tasks import MODULES, task_of
from tokenmill.errors import CheckpointError, HubAwayError, SettingsError
from tokenmill.fleet.engines import (
    FILE_FLAGS,
    Flags,
    Place,
    given_settings,
    key_warning,
    other_command,
    our_command,
    our_settings,
)
from tokenmill.fleet.shims import shims_in
from tokenmill.fleet.state import MAIN, ReplicaTemplate, ResourceNeeds, VersionSpec
from tokenmill.lab.plan import footprint
from tokenmill.lab.plan.hardware import CatalogueGpu, load_catalogue
from tokenmill.lab.plan.layout import Layout
from tokenmill.lab.plan.subject import find_subject
from tokenmill.settings import ServeSettings
from tokenmill.settings.documents import Draft
from tokenmill.settings.fleet import Deployment, Fleet
from tokenmill.settings.lab import PlanSettings
from tokenmill.settings.platform import Hardware
from tokenmill.settings.tasks import CPU_ONLY, Task, check_settings

# A change to any of these needs new replicas. All else takes effect on those that run.
_OF_POOL = {"settings", "parallel", "selector", "resources"}
VERSIONED = {"model", "revision", "engine", "command", "env", "secrets", *_OF_POOL}
_TOKEN = "HF_TOKEN"
_PLANNED = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization")


def versioned(deployment: Deployment) -> dict[str, object]:
    values = deployment.model_dump(mode="json", include=VERSIONED, exclude_defaults=True) | {"engine": deployment.runs}
    if deployment.prefill:
        values["prefill"] = deployment.prefill.model_dump(mode="json", include=_OF_POOL, exclude_defaults=True)
    return values


@dataclass
class SpecBuilder:
    draft: Draft[Fleet]
    fleet: Fleet
    folder: Path
    """The file's."""
    kinds: tuple[str, ...] = ("local", "ray")
    """Of cluster, where the replicas are to run."""
    is_offline: bool = False
    """Whether a Hub model that cannot be read is only a warning."""
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._gpus: dict[str, tuple[str, CatalogueGpu]] = {}
        gpu_names = {name: hardware.gpu for name, hardware in self.fleet.classes.items() if hardware.gpu}
        if not gpu_names:
            return
        catalogue = load_catalogue()
        for name, gpu_name in gpu_names.items():
            try:
                found = catalogue.find(gpu_name)
                self._gpus[name] = found, catalogue.gpus[found]
            except (SettingsError, KeyError):
                where = self.draft.place("hardware", name, "gpu")
                self.warnings.append(f"{where}: the planner knows no {gpu_name}, so memory fit is not checked.")

    def build(self, name: str, before: VersionSpec | None = None, names: list[str] | None = None) -> VersionSpec:
        """`names` are those that the replicas answer to."""
        deployment = self.fleet.deployments[name]
        place = partial(self.draft.place, "deployments", name)
        model = deployment.model
        commit = deployment.revision
        with self._hub_token(deployment, place):
            source = self._source(deployment, before, place)
            if source:
                model = source.name
                commit = source.commit
            pinned = _ModelFacts(name=model or "", commit=commit, source=source)
            forms = {
                role: self._templates(deployment, role, pinned, names or [name], place) for role in deployment.pools
            }
        weights = None
        if source:
            weights = _weights_of(source)
        elif model and model.startswith("/"):
            weights = model
        # Under another name for the same commit, it is the same version.
        identity = versioned(deployment) | {"model": model, "revision": commit}
        # So that `up` replaces replicas that an earlier release started with no shim.
        if any(shims_in(form.argv) for form in forms[MAIN].values()):
            identity["has_shim"] = True
        file_hashes = self._file_hashes(forms)
        if file_hashes:
            identity["files"] = file_hashes
        return VersionSpec(
            digest=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12],
            declared=deployment,
            forms=forms,
            folder=str(self.folder),
            model=model,
            commit=commit,
            weights=weights,
        )

    def _file_hashes(self, forms: dict[str, dict[str, ReplicaTemplate]]) -> dict[str, str]:
        """Of the files that settings name, so that an edited chat template makes a new version."""
        hashes = {}
        commands = [form.argv for by_class in forms.values() for form in by_class.values()]
        for flag, value in itertools.pairwise(itertools.chain(*commands)):
            if flag in FILE_FLAGS:
                # The file may be on other machines only, or the value may be the template itself.
                with contextlib.suppress(OSError):
                    hashes[value] = hashlib.sha256((self.folder / value).read_bytes()).hexdigest()
        return hashes

    @contextlib.contextmanager
    def _hub_token(self, deployment: Deployment, place: Place) -> Iterator[None]:
        """Only meanwhile, or every process of the fleet would inherit it."""
        before = os.environ.get(_TOKEN)
        if deployment.model:
            token = deployment.secrets.get(_TOKEN)
            if token:
                try:
                    os.environ[_TOKEN] = token.read()
                except ValueError:
                    self.warnings.append(f"{place('secrets', _TOKEN)}: is not at hand, so the Hub is asked without it.")
        try:
            yield
        finally:
            os.environ.pop(_TOKEN, None)
            if before is not None:
                os.environ[_TOKEN] = before

    def _source(self, deployment: Deployment, before: VersionSpec | None, place: Place) -> Source | None:
        if not deployment.model or (deployment.command and "weights" not in deployment.placeholders):
            if deployment.revision:
                raise SettingsError(f"{place('revision')}: has no effect unless the command has {{weights}}.")
            return None
        model = deployment.model
        revision = deployment.revision
        path = self.folder / re.sub(r"^~(?=/|$)", lambda _: str(Path.home()), model)
        is_here = model.startswith(("/", ".", "~")) or os.access(path, os.F_OK)
        # A branch that has moved changes nothing until the file does.
        if before and (before.declared.model, before.declared.revision) == (model, revision):
            revision = before.commit or revision
        try:
            source = Source(
                os.path.normpath(path) if is_here else model, revision, [CONFIG, INDEX_FILE, MODULES, MODEL_INDEX]
            )
        except CheckpointError as error:
            is_elsewhere = model.startswith("/") and "kubernetes" in self.kinds and not os.access(path, os.F_OK)
            if not is_elsewhere and not (self.is_offline and isinstance(error, HubAwayError)):
                raise SettingsError(f"{place('model')}: {error}") from None
            self.warnings.append(f"{place('model')}: is neither pinned nor sized. {error}")
            return None
        if deployment.runs == "llama.cpp" and not deployment.command and isinstance(source.checkpoint, Folder):
            raise SettingsError(f"{place('model')}: llama.cpp needs a GGUF file, or ID:TYPE for one on the Hub.")
        return source

    def _templates(
        self, deployment: Deployment, role: str, model: "_ModelFacts", names: list[str], place: Place
    ) -> dict[str, ReplicaTemplate]:
        pool = deployment.pools[role]
        place_of_pool = place if role == MAIN else partial(place, role)
        clusters = {name: each for name, each in self.fleet.places.items() if each.kind in self.kinds}
        if pool.parallel.nodes > 1 and "kubernetes" not in self.kinds:
            if not deployment.is_ours:
                raise SettingsError(
                    f"{place_of_pool('parallel', 'nodes')}: another engine spans machines only on Kubernetes."
                )
            clusters = {name: each for name, each in clusters.items() if each.kind == "ray"}
        pairs = pool.selector.matches(self.fleet.classes, clusters)
        if not pairs:
            if pool.parallel.nodes > 1:
                need = "a Ray cluster"
            else:
                need = "a local or Ray cluster"
            raise SettingsError(
                f"{place_of_pool()}: `up` needs {need} for it. For Kubernetes, use `export kubernetes`."
            )
        settings = None
        if deployment.is_ours:
            settings = our_settings(deployment, role, place)
        has_key = "kubernetes" not in self.kinds or self.fleet.kubernetes.front == "gateway"
        if settings:
            command = []
        else:
            command = other_command(deployment, model.name, model.commit, names, place, has_key)
        if has_key:
            warning = key_warning(deployment)
            if warning:
                self.warnings.append(f"{place('command')}: {warning}")
        if settings and all(clusters[name].kind == "local" for _, name in pairs):
            for key in ("chat_template", "simulate_script"):
                path = getattr(settings, key)
                if isinstance(path, Path) and not os.access(self.folder / path, os.R_OK):
                    raise SettingsError(f"{given_settings(deployment, role, place)[1][key]}: cannot read {path}.")
        forms = {}
        faults = []
        for kind in dict.fromkeys(kind for kind, _ in pairs):
            try:
                forms[kind] = self._template(deployment, role, kind, model, settings, command, names, place)
            except (SettingsError, CheckpointError) as error:
                where = place_of_pool()
                if self.fleet.hardware:
                    where += f": on {kind}"
                faults.append(f"{where}: {error}")
        if not forms:
            raise SettingsError(faults[0])
        self.warnings += faults
        return forms

    def _template(
        self,
        deployment: Deployment,
        role: str,
        kind: str,
        model: "_ModelFacts",
        settings: ServeSettings | None,
        command: list[str],
        names: list[str],
        place: Place,
    ) -> ReplicaTemplate:
        """`settings` are our own engine's. Any other engine is started by `command`."""
        pool = deployment.pools[role]
        asked = pool.resources
        num_nodes = pool.parallel.nodes
        ranks_per_node = pool.parallel.ranks // num_nodes
        task = model.task(settings)
        if settings and task != "generate":
            check_settings(settings.model_copy(update={"device": "cuda"}) if asked.gpus else settings, task)
        num_gpus = asked.gpus
        if num_gpus is None:
            num_gpus = ranks_per_node if self._uses_gpus(deployment, kind, settings, task) else 0
        _check_gpus(num_gpus, ranks_per_node, self.fleet.classes[kind] if self.fleet.hardware else None)

        if settings and asked.cpus and not num_gpus and not settings.threads:
            settings = settings.model_copy(update={"threads": max(1, int(asked.cpus / ranks_per_node))})
        given, _ = given_settings(deployment, role, place)
        flags: Flags = {"revision": model.commit, "served_model_name": names}
        runs_on_gpus = num_gpus and not (settings and settings.simulate)
        if runs_on_gpus:
            flags["device"] = "cuda"

        if not model.source:
            size = footprint.Footprint(asked.memory or 0, "not estimated")
        elif settings and task != "generate":
            size = footprint.of_pipeline(model.source, task, settings, asked.memory)
            flags["max_memory_bytes"] = asked.memory
        elif runs_on_gpus:
            size = self._on_gpus(model, kind, deployment, role, given)
        elif settings:
            size = footprint.on_cpus(model.source, settings, asked.memory, num_nodes)
            flags["kv_cache_memory_bytes"] = size.kv
            flags["max_memory_bytes"] = asked.memory if size.kv and num_nodes == 1 else None
        else:
            size = footprint.from_files(model.source, asked.memory)

        num_cpus = asked.cpus
        if num_cpus is None:
            threads_per_rank = (settings and settings.threads) or 1
            num_cpus = ranks_per_node * threads_per_rank
        if settings:
            command = our_command(settings, model.name, flags)
        needs = ResourceNeeds(cpus=num_cpus, gpus=num_gpus, memory=size.memory, nodes=num_nodes)
        return ReplicaTemplate(argv=command, needs=needs, fit=size.text)

    def _uses_gpus(self, deployment: Deployment, kind: str, settings: ServeSettings | None, task: Task) -> bool:
        """For a pool whose `resources` do not say."""
        needs_gpu = deployment.runs in ("vllm", "sglang") or bool(settings and settings.device == "cuda")
        is_cpu_only = settings and ("cpu" in (settings.device, settings.backend) or task in CPU_ONLY)
        has_gpu = self.fleet.classes[kind].gpu or (needs_gpu and not self.fleet.hardware)
        if has_gpu and not is_cpu_only:
            return True
        if needs_gpu:
            raise SettingsError("It needs a class with a gpu, or `resources: {gpus: 0}` for a build for CPUs.")
        return False

    def _on_gpus(
        self, model: "_ModelFacts", kind: str, deployment: Deployment, role: str, given: Mapping[str, object]
    ) -> footprint.Footprint:
        pool = deployment.pools[role]
        try:
            name, gpu = self._gpus[kind]
            subject = find_subject(model.name, model.commit)
            planned = {key: given[key] for key in _PLANNED if key in given}
            if "context_length" in given:
                planned["max_model_len"] = given["context_length"]
            if "fp8" in str(given.get("kv_cache_dtype")):
                planned["kv_cache_dtype"] = "fp8"
            # The others shorten the context to what fits, but vLLM refuses to start.
            if deployment.runs == "vllm" and subject.anatomy.max_model_len:
                planned.setdefault("max_model_len", subject.anatomy.max_model_len)
            settings = PlanSettings.parse(planned)
        except (KeyError, CheckpointError, SettingsError):
            return footprint.Footprint(pool.resources.memory or 0, "not estimated")
        precision = str(given.get("quantization"))
        if precision not in ("fp8", "int8", "int4"):
            precision = subject.stored.name
        layout = Layout(
            gpu=name,
            quantization=precision,
            tensor_parallel_size=pool.parallel.tensor,
            pipeline_parallel_size=pool.parallel.pipeline,
            expert_parallel=pool.parallel.expert,
        )
        return footprint.on_gpus(subject, gpu, layout, settings, pool.resources.memory)


@dataclass(frozen=True)
class _ModelFacts:
    name: str
    commit: str | None
    source: Source | None

    def task(self, settings: ServeSettings | None) -> Task:
        """As far as our own engine is concerned."""
        if self.source and settings:
            return task_of(self.source.checkpoint, settings.convert)
        return "generate"


def _check_gpus(gpus: int, ranks: int, hardware: Hardware | None) -> None:
    if 0 < gpus < ranks:
        raise SettingsError(f"It has {ranks} ranks on each machine, but resources.gpus is {gpus}.")
    if gpus and hardware and not hardware.gpu:
        raise SettingsError(f"resources.gpus is {gpus}, but the class has no gpu.")
    if hardware and gpus > (hardware.gpus or gpus):
        raise SettingsError(f"It needs {gpus} GPUs in a machine, which has {hardware.gpus}. Raise parallel.nodes.")


def weights_path(source: Source) -> Path:
    """What another engine is given: the folder, or the first GGUF file."""
    if isinstance(source.checkpoint, Folder):
        return source.checkpoint.path
    return source.checkpoint.weight_files()[0]


def _weights_of(source: Source) -> str:
    path = weights_path(source)
    return str(path.relative_to(source.folder.parents[2]) if source.commit else path)
