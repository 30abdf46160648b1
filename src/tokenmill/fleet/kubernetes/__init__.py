"""A fleet file as manifests, for Kubernetes' own controllers to run."""

from collections import Counter
from collections.abc import Iterator

from tokenmill.errors import SettingsError
from tokenmill.fleet.kubernetes.fronts import gateway_objects, names_of, pool_front
from tokenmill.fleet.kubernetes.site import ExportedPool, Json, Site
from tokenmill.fleet.kubernetes.text import to_comment, to_yaml
from tokenmill.fleet.kubernetes.workloads import network_policy, pool_objects, weights_claim
from tokenmill.fleet.specs import SpecBuilder
from tokenmill.fleet.submit import FleetFile
from tokenmill.settings.fleet import Fleet
from tokenmill.settings.values import did_you_mean

# A name also stands in its pods' names and labels, with a suffix.
_LONGEST_NAME = {"LeaderWorkerSet": 45}


def _for_cluster(file: FleetFile, name: str | None, warnings: list[str]) -> Fleet:
    """The part of the fleet that one cluster runs. A file that names none of that kind is exported whole."""
    fleet = file.fleet
    clusters = {each: own for each, own in fleet.clusters.items() if own.kind == "kubernetes"}
    if name and name not in clusters:
        raise SettingsError(
            f"--cluster {name}: the file has no Kubernetes cluster of that name.{did_you_mean(name, clusters)}"
        )
    if not name and len(clusters) > 1:
        raise SettingsError(f"Give --cluster, one of: {', '.join(clusters)}.")
    if not clusters:
        return fleet
    name = name or next(iter(clusters))
    own = {name: clusters[name]}
    if own[name].region in fleet.regions:
        warnings.append(f"Nothing enforces the limits of the region {own[name].region} there; use a ResourceQuota.")
    absent = {
        each
        for each, declared in fleet.managed.items()
        if not all(pool.selector.matches(fleet.classes, own) for pool in declared.pools.values())
    }
    warnings += [f"{each} is left out, since its selector rules out {name}." for each in sorted(absent)]
    services = {}
    for each, service in fleet.offered.items():
        weights = {n: weight for n, weight in service.deployments.items() if n not in absent}
        if any(weights.values()):
            services[each] = service.model_copy(update={"deployments": weights})
    for each, service in services.items():
        if any(other not in services for other in service.fallback):
            services[each] = service.model_copy(update={"fallback": [n for n in service.fallback if n in services]})
    deployments = {each: own for each, own in fleet.deployments.items() if each not in absent}
    if not deployments:
        raise SettingsError(f"No deployment may run on {name}.")
    return fleet.model_copy(update={"clusters": own, "deployments": deployments, "services": services})


def _needs_gateway(fleet: Fleet) -> Iterator[tuple[str, ...]]:
    """What only our gateway can do."""
    if fleet.callers:
        yield ("callers",)
    yield from (("gateway", key) for key in sorted(fleet.gateway.model_fields_set - {"host", "port", "timeouts"}))
    yield from (("gateway", "timeouts", key) for key in sorted(fleet.gateway.timeouts.model_fields_set - {"whole"}))
    for name, service in fleet.services.items():
        if service.fallback:
            yield "services", name, "fallback"
        if any("*" in each for each in service.aliases):
            yield "services", name, "aliases"
    for name, own in fleet.deployments.items():
        keys = own.model_fields_set & {
            "endpoints",
            "dns",
            "prefill",
            "max_in_flight",
            "prices",
            "image_tokens",
            "hold",
            "apis",
            "task",
        }
        yield from (("deployments", name, key) for key in sorted(keys))
        if not own.replicas.min:
            yield "deployments", name, "replicas"


def _pools(file: FleetFile, site: Site) -> Iterator[ExportedPool]:
    fleet = site.fleet
    builder = SpecBuilder(
        draft=file.draft,
        fleet=fleet,
        folder=file.path.parent,
        kinds=("local", "ray", "kubernetes"),
        is_offline=True,
        warnings=site.warnings,
    )
    for name, declared in fleet.managed.items():
        place = file.draft.place("deployments", name)
        if not declared.image and not declared.is_ours:
            raise SettingsError(f"{place}: needs image, since the engine is not ours.")
        # With no gateway of ours to change it, a request has the name that its caller wrote.
        served = [n for each, own in fleet.offered.items() if name in own.deployments for n in names_of(each, own)]
        spec = builder.build(name, names=None if site.has_gateway else served)
        if spec.weights and not spec.commit:
            site.warnings.append(f"{place}: the image or the volume must have the model at {spec.model}.")
        elif ("weights" in declared.placeholders or declared.runs == "llama.cpp") and not spec.weights:
            raise SettingsError(f"{place}: the Hub must be reachable, to find where its weights will be.")
        for role, forms in spec.forms.items():
            kind, *others = forms
            if others:
                site.warnings.append(f"{place}: a pod has one class, so it gets {kind}, and not {', '.join(others)}.")
            yield ExportedPool(deployment=name, role=role, spec=spec, form=forms[kind], hardware=fleet.classes[kind])


def _check_names(objects: list[Json]) -> None:
    for (kind, name), count in Counter((each["kind"], each["metadata"]["name"]) for each in objects).items():
        if count > 1:
            raise SettingsError(f"Two objects would be the {kind} {name}. Rename the deployment.")
        longest = _LONGEST_NAME.get(kind, 63)
        if len(name) > longest:
            raise SettingsError(f"The {kind} {name} would have a name over {longest} characters. Shorten its parts.")


def export(file: FleetFile, cluster: str | None) -> tuple[str, list[str]]:
    """The manifests, and warnings. No secret is in them."""
    warnings: list[str] = []
    site = Site(file.name, _for_cluster(file, cluster, warnings), warnings=warnings)
    if not site.has_gateway:
        path = next(_needs_gateway(site.fleet), None)
        if path:
            raise SettingsError(f"{file.draft.place(*path)}: needs our gateway, but kubernetes.front is pool.")
    pools = list(_pools(file, site))
    objects = list(weights_claim(site)) if pools else []
    for pool in pools:
        try:
            objects += pool_objects(site, pool)
        except SettingsError as error:
            raise SettingsError(f"{file.draft.place('deployments', pool.deployment)}: {error}") from None
    objects += [network_policy(site, name) for name in site.fleet.managed]
    objects += (gateway_objects if site.has_gateway else pool_front)(site, pools)
    _check_names(objects)
    lines = [f"The fleet {site.name}, as `tokenmill export kubernetes` writes it."]
    if site.keys:
        lines += [f"First make the Secret {site.secret}, with these keys:"]
        lines += [f"  {name}: {holds}" for name, holds in site.keys.items()]
    return "".join(map(to_comment, lines)) + to_yaml(objects), warnings
