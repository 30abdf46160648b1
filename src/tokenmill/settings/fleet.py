"""The fleet file: where models run, their deployments, the services in front of them, their callers, the gateway."""

import re
from collections.abc import Collection, Iterable
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenmill.settings import Collector, Origins
from tokenmill.settings.addresses import names_loopback, parse_url
from tokenmill.settings.documents import KeyFault, MayBeEmpty, OneOrMore, Version, YamlSection
from tokenmill.settings.managed import Managed, Word, Workers
from tokenmill.settings.platform import Cluster, Hardware, Kubernetes, Label, RegionLimits, check_label
from tokenmill.settings.references import Address, File, Secret, check_address
from tokenmill.settings.tasks import Task
from tokenmill.settings.units import Price, Seconds, Share, Span
from tokenmill.settings.values import Bytes, Count, Names, Text, Whole, did_you_mean

Engine = Literal["tokenmill", "vllm", "sglang", "llama.cpp", "openai", "anthropic", "other"]
Api = Literal["chat", "completions", "responses", "messages"]
DEFAULT_CALLER = "default"


def _trusted_address(text: str) -> str:
    url = parse_url(check_address(text))
    if url.scheme != "https" and not names_loopback(url.host or ""):
        raise ValueError("should begin with https://, since whoever answers there decides who may call")
    return text.strip()


class Prices(YamlSection):
    input: Price = Field(description="For a million prompt tokens.")
    cached_input: Price | None = Field(default=None, description="For a million that were cached. Unset: as input.")
    output: Price = Field(description="For a million generated tokens.")

    def cost(self, prompt: int, cached: int, output: int) -> float:
        if self.cached_input is None:
            cheaper = self.input
        else:
            cheaper = self.cached_input
        return ((prompt - cached) * self.input + cached * cheaper + output * self.output) / 1e6


class Prefill(Workers):
    """Replicas that compute long prompts for another deployment."""

    deployment: Text | None = Field(
        default=None, description="With endpoints or dns: the deployment whose replicas run with --role prefill."
    )
    min_tokens: Count = Field(default=256, description="A prompt with fewer uncached tokens is not handed off.")
    max_cached: Share = Field(
        default=0.8,
        description="A prompt is not handed off if the decode replica has cached more than this share of it.",
    )
    timeout: Span | None = Field(
        default=None,
        description="After this long, the decode replica runs the prefill itself. Unset: timeouts.first_token.",
    )

    @classmethod
    def expand(cls, value: object) -> object:
        if isinstance(value, str):
            return {"deployment": value}
        return value


class Deployment(Managed):
    """Replicas that are alike. With neither endpoints nor dns, they are ours to start."""

    endpoints: Annotated[list[Address], OneOrMore] = Field(
        default=[], description="The URLs of replicas that already run, with or without /v1."
    )
    dns: Address | None = Field(
        default=None, description="A URL whose host name resolves to one address for each replica."
    )
    model: Annotated[Word, Field(min_length=1, max_length=1000)] | None = Field(
        default=None,
        description="The model to load: a Hub id, a folder or a file. With endpoints or dns, the replicas' name for "
        "the model (unset: the service's name, or the first model that they list).",
    )
    engine: Engine | None = Field(
        default=None, description="The engine that the replicas run. Unset: tokenmill, or detected if they already run."
    )
    apis: Annotated[list[Api], OneOrMore] | None = Field(
        default=None,
        min_length=1,
        description="The APIs that the replicas serve. Other APIs are translated. Unset: detected.",
    )
    task: Task | None = Field(
        default=None, description="What the model does, which decides its health check. Unset: detected."
    )
    api_key: Secret | None = Field(default=None, description="The replicas' API key, as {env: NAME} or {file: PATH}.")
    ca_file: File | None = Field(default=None, description="PEM certificates to trust instead of the system's.")
    max_in_flight: Count | None = Field(
        default=None,
        description="The most concurrent requests for one replica. More wait in the gateway's queue. Unset: no limit.",
    )
    prices: Prices | None = Field(
        default=None, description="Prices for a million tokens: input, output and optionally cached_input."
    )
    image_tokens: Count | None = Field(
        default=None,
        le=65536,
        description="The tokens in an image, where the gateway must estimate them. "
        "Unset: 256 for a model named Gemma 3, 280 for Gemma 4, and otherwise 1,000.",
    )
    prefill: Prefill | None = Field(
        default=None, description="A pool of replicas that runs this deployment's long prefills."
    )
    hold: Span | None = Field(
        default=None,
        description="How long a request waits while no replica is healthy. Unset: 0 with endpoints or dns, "
        "start_timeout with scale to zero, and otherwise max(60s, 3 x cold start).",
    )

    @property
    def is_managed(self) -> bool:
        return not self.model_fields_set & {"endpoints", "dns"}

    @property
    def runs(self) -> Engine:
        """The engine of a managed deployment."""
        return self.engine or ("other" if self.command else "tokenmill")

    @property
    def is_ours(self) -> bool:
        """Whether `tokenmill serve` is started, by a command that we write."""
        return self.runs == "tokenmill" and not self.command

    @property
    def pools(self) -> dict[str, Workers]:
        """By role."""
        return {"main": self, **({"prefill": self.prefill} if self.prefill else {})}

    def _check_managed(self) -> None:
        if not self.model and not self.command:
            raise ValueError("needs endpoints or dns for replicas that run already, or a model to start")
        if self.runs in ("openai", "anthropic"):
            raise KeyFault("is a hosted API, so it needs endpoints", "engine")
        if self.runs == "other" and not self.command:
            raise KeyFault("needs a command", "engine")
        if self.revision and not self.model:
            raise KeyFault("has no effect without model", "revision")
        if not self.model:
            used = sorted(self.placeholders & {"model", "weights"})
            if used:
                raise KeyFault(f"has {{{used[0]}}}, so give a model", "command")
        for name in sorted(self.model_fields_set & {"api_key", "ca_file"}):
            raise KeyFault("is for replicas that run already; those that are started get a key of their own", name)
        if self.prefill and self.prefill.deployment:
            raise KeyFault("is for replicas that run already; give the pool's own replicas and settings", "prefill")
        if self.prefill and not self.is_ours:
            raise KeyFault("needs Tokenmill's engine, with no command", "prefill")
        if self.prefill and not self.prefill.replicas.min:
            raise KeyFault("cannot be 0, since no request waits for a prefill replica", "prefill", "replicas")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_managed:
            self._check_managed()
            return self
        if not self.endpoints and not self.dns and not self.hold:
            raise ValueError("needs endpoints or dns")
        moot = "has no effect with endpoints or dns, whose replicas run already"
        for name in sorted(self.model_fields_set & Managed.model_fields.keys()):
            raise KeyFault(moot, name)
        if self.prefill:
            for name in sorted(self.prefill.model_fields_set & Workers.model_fields.keys()):
                raise KeyFault(moot, "prefill", name)
        if self.prefill and not self.prefill.deployment:
            raise KeyFault("needs deployment, the one whose replicas have --role prefill", "prefill")
        twice = [index for index, each in enumerate(self.endpoints) if each in self.endpoints[:index]]
        if twice:
            raise KeyFault("is listed twice", "endpoints", twice[0])
        return self


class Targets(YamlSection):
    first_token: Span = Field(default=5, description="The target time to the first visible token (TTFT).")
    time_a_token: Span = Field(default=0.2, description="The target mean time per output token (TPOT).")
    patience: Span = Field(
        default=30, description="A request counts as unanswered if its caller leaves after this long with no output."
    )
    fast_share: Share = Field(
        default=0.99, gt=0.5, lt=1, description="The share of streams that should meet each latency target."
    )
    answered_share: Share = Field(
        default=0.999, gt=0.5, lt=1, description="The share of requests that should get a complete, usable answer."
    )


def _weights(value: object) -> object:
    if isinstance(value, dict):
        return {name: each.removesuffix("%").strip() if isinstance(each, str) else each for name, each in value.items()}
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("should be a name, a list of names, or `name: weight` lines")
    return dict.fromkeys(names, 1)


class Service(YamlSection):
    """A model as callers know it."""

    deployments: Annotated[dict[Text, Annotated[Whole, Field(ge=0)]], BeforeValidator(_weights)] = Field(
        description="A deployment's name, or several with weights, as in {v1: 90, v2: 10}."
    )
    aliases: Names = Field(default=[], description="Other names for the service. * matches any text.")
    fallback: Names = Field(default=[], description="Services that answer, in this order, when this one cannot.")
    targets: Annotated[Targets, MayBeEmpty] = Field(
        default=Targets(), description="The service's SLOs, on which its alerts are based."
    )


class CallerQuota(YamlSection):
    """What one caller may use."""

    priority: Whole = Field(
        default=0, ge=-1000, le=1000, description="Lower values go first. A request may only make itself less urgent."
    )
    requests_per_minute: Count | None = Field(
        default=None, description="The request rate limit. A whole minute's allowance may come in one burst."
    )
    tokens_per_minute: Count | None = Field(
        default=None, description="The token rate limit, for prompt and output tokens together."
    )
    concurrency: Count | None = Field(default=None, description="The most requests that may be open at once.")
    daily_tokens: Count | None = Field(default=None, description="The quota of tokens for a UTC day.")
    monthly_tokens: Count | None = Field(default=None, description="The quota of tokens for a UTC calendar month.")
    daily_budget: Price | None = Field(
        default=None, description="The most cost in a UTC day, by the deployments' prices."
    )
    monthly_budget: Price | None = Field(
        default=None, description="The most cost in a UTC calendar month, by the deployments' prices."
    )


class Oidc(YamlSection):
    issuer: Annotated[Text, AfterValidator(_trusted_address)] = Field(
        description="The issuer's URL, exactly as in the tokens' iss claim."
    )
    audience: Names = Field(min_length=1, description="The aud that a bearer token must have; one or several.")
    jwks_url: Annotated[Text, AfterValidator(_trusted_address)] | None = Field(
        default=None, description="The URL of the issuer's signing keys. Unset: found by OIDC discovery."
    )
    ca_file: File | None = Field(default=None, description="PEM certificates to trust instead of the system's.")
    caller_claim: Text = Field(
        default="sub", description="The claim that names the caller. The name gets the prefix oidc:."
    )
    tenant_claim: Text | None = Field(default=None, description="The claim that names the tenant. Unset: the caller.")
    client_id: Text | None = Field(
        default=None, description="The OIDC client id. Setting it turns on the web page's login."
    )
    client_secret: Secret | None = Field(default=None, description="The client's secret, unless it is a public client.")
    public_url: Address | None = Field(default=None, description="The gateway's URL as a browser sees it.")
    session: Span = Field(default=8 * 3600, description="How long a login lasts.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.client_id and not self.public_url:
            raise KeyFault("needs public_url, to which the issuer sends people back", "client_id")
        for name in sorted(self.model_fields_set & {"client_secret", "public_url", "session"}):
            if not self.client_id:
                raise KeyFault("has no effect without client_id", name)
        return self


class Policy(YamlSection):
    url: Address = Field(description="The URL that is asked about each request, in the form of OPA's data API.")
    api_key: Secret | None = Field(
        default=None, description="The policy service's key, as {env: NAME} or {file: PATH}."
    )
    ca_file: File | None = Field(default=None, description="PEM certificates to trust instead of the system's.")
    timeout: Span = Field(default=2, description="A request is refused if the policy service takes longer than this.")
    send_body: bool = Field(
        default=False, description="Whether the policy service also gets the request's body, including the prompt."
    )


class Identity(YamlSection):
    required: bool | None = Field(
        default=None,
        description="Whether callers need a credential. Unset: true off loopback, through a proxy, with oidc, or once "
        "the store has had a key.",
    )
    open_metrics: bool | None = Field(
        default=None, description="Whether /metrics needs no credential. Unset: only on loopback, with no proxy."
    )
    metrics_key: Secret | None = Field(
        default=None,
        description="A key for /metrics alone, as {env: NAME} or {file: PATH}. It works while the store is down.",
    )
    share_cache: bool = Field(default=False, description="Whether all tenants share one prefix cache.")
    oidc: Oidc | None = Field(default=None, description="An OpenID Connect issuer whose tokens are accepted.")
    policy: Policy | None = Field(default=None, description="A service of yours that may refuse any request.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.oidc and self.required is False:
            raise KeyFault("has no effect with `required: false`", "oidc")
        return self


class Timeouts(YamlSection):
    connect: Span = Field(default=5, description="The longest wait to connect to a backend.")
    first_token: Span = Field(
        default=300, description="The longest wait from sending a streaming request to its first token."
    )
    idle: Span = Field(
        default=300,
        description="The longest gap between tokens, and the longest that a backend may answer nothing at all.",
    )
    whole: Span | None = Field(
        default=None, description="The longest time for a whole reply, including retries. Unset: no limit."
    )
    keep_alive: Span = Field(default=10, description="A client's stream gets a keep-alive after this much silence.")
    client: Span = Field(default=30, description="The longest that a client may pause while sending or reading.")
    drain: Seconds = Field(
        default=30,
        description="How long open requests have to finish after SIGTERM. Under `up`, the deployments' longest drain.",
    )


class QueueSettings(YamlSection):
    size: Count = Field(default=1000, le=100_000, description="The most requests that may wait for one deployment.")
    timeout: Span = Field(default=30, description="The longest that a request may wait in the queue.")


class StoredResponses(YamlSection):
    store: bool = Field(default=True, description="Keep them in memory, for later requests to refer to.")
    max_bytes: Bytes = Field(default=256 << 20, description="The most memory that they hold.")
    ttl: Span = Field(default=3600, description="How long each stays stored.")


class Health(YamlSection):
    interval: Span = Field(
        default=10, description="A replica that has generated nothing for this long gets a health check."
    )
    timeout: Span = Field(default=30, description="How long the health check's one token may take.")
    failures: Count = Field(default=3, description="Consecutive failures after which a replica is ejected.")


def _valkey_address(text: str) -> str:
    if not re.fullmatch(r"(valkey|redis)s?://[^/?#\s]+(/\d*)?", text):
        raise ValueError("should be like valkey://host:6379/0, or valkeys:// for TLS")
    if re.search(r"//[^/]*:[^/]*@", text):
        raise ValueError("may not hold a password; give `password: {env: NAME}`")
    try:
        urlsplit(text).port  # noqa: B018
    except ValueError:
        raise ValueError("its port should be a number up to 65535") from None
    return text


class Storage(YamlSection):
    sqlite: File | None = Field(
        default=None, description="The SQLite file. Unset: tokenmill/gateway.db in XDG_STATE_HOME."
    )
    valkey: Annotated[Text, AfterValidator(_valkey_address)] | None = Field(
        default=None, description="A Valkey URL, to share keys, limits and usage among gateways."
    )
    password: Secret | None = Field(default=None, description="Valkey's password, as {env: NAME} or {file: PATH}.")
    ca_file: File | None = Field(default=None, description="PEM certificates to trust for valkeys://.")

    @classmethod
    def expand(cls, value: object) -> object:
        if isinstance(value, str):
            return {"valkey" if "://" in value else "sqlite": value}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sqlite and self.valkey:
            raise ValueError("give either sqlite or valkey")
        for name in sorted(self.model_fields_set & {"password", "ca_file"}):
            if not self.valkey:
                raise KeyFault("has no effect without valkey", name)
        return self


class Gateway(YamlSection):
    host: Text = Field(default="127.0.0.1", description="The address to listen on.")
    port: Whole = Field(default=8080, ge=0, le=65535, description="The port to listen on. 0 picks a free one.")
    ssl_certfile: File | None = Field(default=None, description="A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: File | None = Field(default=None, description="The PEM private key, if it is not in ssl_certfile.")
    allowed_origins: Origins | None = Field(
        default=None,
        description="Web origins that may call (CORS). Unset: any if credentials are required, otherwise none.",
    )
    max_body_bytes: Bytes = Field(default=32 << 20, description="The largest request body.")
    max_held_bytes: Bytes = Field(
        default=1 << 30, description="The most memory that all open requests may hold together."
    )
    retries: Whole = Field(
        default=2, ge=0, le=10, description="The most attempts after a request's first, including fallbacks."
    )
    retry_budget: Share = Field(
        default=0.2, description="The most retries as a share of requests, beyond a reserve of ten."
    )
    usage_retention: Span = Field(default=90 * 86400, description="How long usage records are kept.")
    access_log: File | None = Field(default=None, description="A file that gets one JSON line for each request.")
    otlp_traces_endpoint: Collector | None = Field(default=None, description="An OTLP/HTTP collector for spans.")
    store: Annotated[Storage, MayBeEmpty] = Field(
        default=Storage(), description="Where keys and usage are kept: a SQLite file or a Valkey URL."
    )
    identity: Annotated[Identity, MayBeEmpty] = Field(default=Identity(), description="How callers are authenticated.")
    timeouts: Annotated[Timeouts, MayBeEmpty] = Field(
        default=Timeouts(), description="Timeouts for backends and clients."
    )
    queue: Annotated[QueueSettings, MayBeEmpty] = Field(
        default=QueueSettings(), description="The queue in front of each deployment that has max_in_flight or hold."
    )
    health: Annotated[Health, MayBeEmpty] = Field(default=Health(), description="Health checks of replicas.")
    responses: Annotated[StoredResponses, MayBeEmpty] = Field(
        default=StoredResponses(), description="Stored replies of the Responses API."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise KeyFault("needs ssl_certfile", "ssl_keyfile")
        if self.max_body_bytes > self.max_held_bytes:
            raise ValueError("max_body_bytes is more than max_held_bytes")
        return self


def _check_known(names: Iterable[str], known: Collection[str], kind: str, *place: str) -> None:
    for name in names:
        if name not in known:
            raise KeyFault(f"{name} is no {kind}.{did_you_mean(name, known)}", *place)


class Fleet(YamlSection):
    version: Version = Field(default=1, description="The version of the file's format.")
    name: Label | None = Field(
        default=None,
        description="The fleet's name, for `up`, Kubernetes objects, keys and usage. Unset: the file's name.",
    )
    hardware: Annotated[dict[Label, Annotated[Hardware, MayBeEmpty]], MayBeEmpty] = Field(
        default={}, description="Hardware classes, by name. Unset: one class that matches any machine."
    )
    clusters: Annotated[dict[Label, Annotated[Cluster, MayBeEmpty]], MayBeEmpty] = Field(
        default={}, description="Clusters, by name, in order of preference. Unset: this machine."
    )
    regions: Annotated[dict[Label, Annotated[RegionLimits, MayBeEmpty]], MayBeEmpty] = Field(
        default={}, description="Limits for each region, over all of its clusters."
    )
    kubernetes: Annotated[Kubernetes, MayBeEmpty] = Field(
        default=Kubernetes(), description="Settings for `export kubernetes`."
    )
    deployments: dict[Text, Deployment] = Field(min_length=1, description="Sets of identical replicas, by name.")
    services: Annotated[dict[Text, Service], MayBeEmpty] = Field(
        default={}, description="The model names that callers ask for. Unset: every model that the deployments list."
    )
    callers: Annotated[dict[Text, Annotated[CallerQuota, MayBeEmpty]], MayBeEmpty] = Field(
        default={},
        description="Limits, by caller name. The entry `default` applies to each caller; a caller's own entry "
        "overrides it.",
    )
    gateway: Annotated[Gateway, MayBeEmpty] = Field(default=Gateway(), description="The gateway's own settings.")

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        owners = {name: name for name in self.services}
        for name, service in self.services.items():
            for wanted in service.deployments:
                if wanted not in self.deployments:
                    hint = did_you_mean(wanted, self.deployments)
                    raise KeyFault(f"there is no such deployment.{hint}", "services", name, "deployments", wanted)
            if not any(service.deployments.values()):
                raise KeyFault("needs one with a weight above 0", "services", name, "deployments")
            for other in service.fallback:
                if other not in self.services or other == name:
                    hint = did_you_mean(other, self.services.keys() - {name})
                    raise KeyFault(f"{other} is not another service.{hint}", "services", name, "fallback")
            for alias in service.aliases:
                if owners.setdefault(alias, name) != name:
                    raise KeyFault(f"{alias} is already a name of {owners[alias]}", "services", name, "aliases")
        return self

    @model_validator(mode="after")
    def _check_prefill(self) -> Self:
        for name, own in self.deployments.items():
            if not own.prefill or not own.prefill.deployment:
                continue
            place = ("deployments", name, "prefill")
            wanted = own.prefill.deployment
            other = self.deployments.get(wanted)
            if not other or wanted == name:
                hint = did_you_mean(wanted, self.deployments.keys() - {name})
                raise KeyFault(f"{wanted} is not another deployment.{hint}", *place)
            if other.is_managed:
                raise KeyFault(f"{wanted} needs endpoints or dns", *place)
            if other.prefill:
                raise KeyFault(f"{wanted} has a prefill deployment of its own", *place)
            if {own.engine, other.engine} - {None, "tokenmill"}:
                raise KeyFault("needs Tokenmill's engine on both sides", *place)
            if own.api_key != other.api_key:
                raise KeyFault(f"needs the api_key of {wanted} to be the same, since KV never crosses keys", *place)
        return self

    @model_validator(mode="after")
    def _check_budgets(self) -> Self:
        for name, allowance in self.callers.items():
            for budget in sorted(allowance.model_fields_set & {"daily_budget", "monthly_budget"}):
                if not any(each.prices for each in self.deployments.values()):
                    raise KeyFault("could never be spent, since no deployment has prices", "callers", name, budget)
        return self

    @model_validator(mode="after")
    def _check_platform(self) -> Self:
        for name, cluster in self.clusters.items():
            _check_known(cluster.hardware, self.hardware, "hardware class", "clusters", name, "hardware")
            first = next(each for each, own in self.clusters.items() if own.runtime == cluster.runtime)
            if first != name and cluster.kind != "kubernetes":
                raise KeyFault(f"is the same machines as {first}", "clusters", name)
        regions = {each.region for each in self.clusters.values() if each.region}
        for name in self.regions:
            _check_known([name], regions, "region among the clusters", "regions", name)
        for name, own in self.managed.items():
            try:
                check_label(name)
            except ValueError as error:
                raise KeyFault(str(error), "deployments", name) from None
            for role, pool in own.pools.items():
                place = ["deployments", name, "selector"]
                if role != "main":
                    place = ["deployments", name, role, "selector"]
                _check_known(pool.selector.hardware, self.hardware, "hardware class", *place, "hardware")
                _check_known(pool.selector.clusters, self.clusters, "cluster", *place, "clusters")
                _check_known(pool.selector.regions, regions, "region", *place, "regions")
                if not pool.selector.matches(self.classes, self.places):
                    raise KeyFault("no cluster that it allows has a class that it allows", *place)
        if self.managed and len(self.managed) < len(self.deployments) and not self.services:
            raise KeyFault("mixes models to start with replicas that run already, so it needs services", "deployments")
        return self

    @property
    def managed(self) -> dict[str, Deployment]:
        return {name: each for name, each in self.deployments.items() if each.is_managed}

    @property
    def classes(self) -> dict[str, Hardware]:
        return self.hardware or {"any": Hardware()}

    @property
    def places(self) -> dict[str, Cluster]:
        return self.clusters or {"local": Cluster()}

    @property
    def offered(self) -> dict[str, Service]:
        """With no services, each managed deployment is one, and also answers to its model's name."""
        if self.services:
            return self.services
        models = [each.model for each in self.managed.values()]
        services = {}
        for name, deployment in self.managed.items():
            values = {"deployments": name}
            model = deployment.model
            if model and models.count(model) == 1 and model not in self.deployments:
                values["aliases"] = model
            services[name] = Service.model_validate(values)
        return services

    @property
    def used(self) -> set[str]:
        """The deployments that a service sends requests to."""
        return {name for each in self.offered.values() for name, weight in each.deployments.items() if weight}

    def allowances(self) -> dict[str, CallerQuota]:
        """Each entry with the default's values filled in."""
        default = self.callers.get(DEFAULT_CALLER, CallerQuota())
        return {DEFAULT_CALLER: default} | {
            name: default.model_copy(update={field: getattr(own, field) for field in own.model_fields_set})
            for name, own in self.callers.items()
        }
