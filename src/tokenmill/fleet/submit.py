"""From a fleet file to what is wanted. Everything is checked before anything is stored."""

import socket
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.fleet.folder import FleetFolder, as_written, encode
from tokenmill.fleet.specs import VERSIONED, SpecBuilder, versioned
from tokenmill.fleet.state import (
    ChangeKind,
    DeploymentState,
    DesiredDeployment,
    DesiredState,
    FleetState,
    Version,
    VersionSpec,
)
from tokenmill.fleet.status import Status
from tokenmill.gateway.config import AT_START, read_references
from tokenmill.gateway.fleet_name import claim_name, name_from
from tokenmill.lab.evals.suite import load_suite
from tokenmill.lab.workload.file import load_workload
from tokenmill.net.listening import Tls
from tokenmill.settings.documents import Draft
from tokenmill.settings.fleet import Fleet
from tokenmill.settings.managed import RolloutRules
from tokenmill.settings.references import Secret


@dataclass(frozen=True)
class FleetFile:
    path: Path
    draft: Draft[Fleet]
    fleet: Fleet

    @classmethod
    def read(cls, given: Path, ray: str | None = None) -> "FleetFile":
        path = given.expanduser().resolve()
        draft = Draft(Fleet, path, str(given))
        if ray:
            if draft.check().clusters:
                raise SettingsError(f"--ray is for a file with no clusters. Give one of {given}'s `kind: ray`.")
            draft.set(("clusters",), {"ray": {"kind": "ray", "address": ray}}, "--ray")
        return cls(path=path, draft=draft, fleet=draft.check())

    @property
    def name(self) -> str:
        return self.fleet.name or name_from(self.path)


@dataclass
class ProposedChange:
    folder: FleetFolder
    wanted: DesiredState
    state: FleetState
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    secrets: dict[Secret | None, str] = field(default_factory=dict, repr=False)

    def commit(self) -> None:
        self.folder.key()
        for secret, text in self.secrets.items():
            if not secret or not secret.env:
                continue
            path = self.folder.kept(secret).file
            if path and not (path.exists() and path.read_text() == text):
                self.folder.write(path, text.encode())
        self.folder.write(self.folder.wanted_file, encode(self.wanted))

    def was_turned_back(self, settled: Status) -> bool:
        """Whether a deployment that this changed, or that was rolling out, has not become what was asked."""
        for own in settled.deployments:
            order = self.wanted.orders.get(own.name)
            before = self.state.deployments.get(own.name)
            is_ours = order and (not before or before.serial != order.serial or before.rollout)
            if order and is_ours and own.stable.digest != order.spec.digest:
                return True
        return False


def propose(file: FleetFile, how: ChangeKind, is_offline: bool = False) -> ProposedChange:
    folder = FleetFolder(file.name)
    fleet = file.fleet
    latest = folder.wanted()
    state = folder.state()
    before = latest if latest and not latest.down else None
    if before and before.file != str(file.path) and not fleet.name:
        raise SettingsError(
            f"A fleet named {file.name} is up from {before.file}. Write `name: {file.name}` in this file to take "
            "its place, or another name to run beside it."
        )
    if latest and latest.down and state.serial < latest.serial and folder.controller() is not None:
        raise SettingsError(f"The fleet {file.name} is still going down. Wait, or use `tokenmill down --force`.")
    if not before and how == "rollout":
        raise SettingsError(
            f"The fleet {file.name} is not up, so there is nothing to compare with. Use `tokenmill up`."
        )
    secrets = read_references(file.draft, fleet).secrets
    _check_gateway(file, folder, before)
    if not fleet.name and not is_offline:
        claim_name(file.path, fleet.gateway.store)
    if not is_offline and any(each.kind == "ray" for each in fleet.places.values()) and not find_spec("ray"):
        raise SettingsError('A Ray cluster needs Ray here too: pip install ".[ray]".')

    builder = SpecBuilder(draft=file.draft, fleet=fleet, folder=file.path.parent, is_offline=is_offline)
    serial = (latest.serial if latest else 0) + 1
    proposal = ProposedChange(
        folder=folder,
        wanted=DesiredState(serial=serial, file=str(file.path), fleet=fleet, orders={}),
        state=state,
        changes=[],
        warnings=builder.warnings,
        secrets=secrets,
    )
    for name, declared in fleet.managed.items():
        _check_rules(file, name, declared.rollout)
        earlier = latest.orders.get(name) if latest else None
        spec = builder.build(name, earlier.spec if earlier else None)
        order = DesiredDeployment(serial=serial, how=how, spec=spec, in_file=spec.digest, rules=declared.rollout)
        if before and name in before.orders:
            order = _next_order(name, order, before.orders[name], state.deployments.get(name), proposal)
        else:
            proposal.changes.append(f"{name}: starts.")
            deployed = state.deployments.get(name)
            if deployed and earlier and _is_held_back(name, order, earlier, deployed, proposal):
                order = msgspec.structs.replace(order, spec=deployed.target.spec)
        proposal.wanted.orders[name] = order
    if before:
        proposal.changes += _other_changes(before.fleet, fleet)
    else:
        proposal.changes.append("The gateway starts.")
    proposal.warnings += [f"No service sends requests to {name}." for name in fleet.managed if name not in fleet.used]
    paused = [name for name, own in fleet.managed.items() if not own.replicas.most]
    proposal.warnings += [
        f"{name} is paused, so its requests fail. For scale to zero, give min and max." for name in paused
    ]
    return proposal


def _next_order(
    name: str,
    new: DesiredDeployment,
    previous: DesiredDeployment,
    deployed: DeploymentState | None,
    proposal: ProposedChange,
) -> DesiredDeployment:
    if not deployed or deployed.serial != previous.serial:
        # The controller has not taken that one yet.
        if previous.in_file == new.in_file:
            return previous
        proposal.changes.append(f"{name}: {_differences(previous.spec, new.spec)}.")
        return new
    stable = deployed.numbered(deployed.stable)
    target = deployed.target
    if new.spec.digest == target.spec.digest:
        is_retry = target is stable and any(each.fault for each in stable.troubles.values())
        if is_retry:
            proposal.changes.append(f"{name}: tries again at once.")
        if is_retry:
            return new
        return msgspec.structs.replace(new, serial=previous.serial, how=previous.how)
    if new.spec.digest == stable.spec.digest:
        proposal.changes.append(f"{name}: v{target.number} is abandoned, and v{stable.number} stays.")
        return new
    if _is_held_back(name, new, previous, deployed, proposal):
        return previous
    way = "a rollout" if new.how == "rollout" else "a rolling update"
    number = deployed.versions[-1].number + 1
    proposal.changes.append(
        f"{name}: v{number} replaces v{stable.number} by {way}: {_differences(stable.spec, new.spec)}."
    )
    return new


def _is_held_back(
    name: str, new: DesiredDeployment, previous: DesiredDeployment, deployed: DeploymentState, proposal: ProposedChange
) -> bool:
    """`up` also restarts a controller, so it must not by itself push what a rollout has not passed."""
    tried = next((each for each in reversed(deployed.versions) if each.spec.digest == new.spec.digest), None)
    if not tried or new.how != "update" or previous.in_file != new.in_file or tried is deployed.target:
        return False
    if tried.how == "update" and tried.outcome in ("failed", "abandoned") and previous.how != "undo":
        return False
    what = {"failed": "could not be rolled out", "replaced": "was undone"}.get(tried.outcome, f"was {tried.outcome}")
    if previous.how == "undo":
        what = "was undone"
    proposal.warnings.append(
        f"{name}: what the file declares {what}, so "
        f"v{deployed.target.number} stays. To try it again, use `tokenmill rollout`."
    )
    return True


def _differences(old: VersionSpec, new: VersionSpec) -> str:
    before, after = (versioned(each.declared) | {"revision": each.commit} for each in (old, new))
    return _changed(before, after) or "its files have moved"


def _changed(before: dict[str, Any], after: dict[str, Any], prefix: str = "") -> str:
    parts = []
    for name in dict.fromkeys([*before, *after]):
        old = before.get(name)
        new = after.get(name)
        if old == new:
            continue
        if (old or new) and isinstance(old or {}, dict) and isinstance(new or {}, dict):
            parts.append(_changed(old or {}, new or {}, f"{prefix}{name}."))
        else:
            parts.append(f"{prefix}{name} {_or_unset(old)} to {_or_unset(new)}")
    return ", ".join(filter(None, parts))


def _or_unset(value: object) -> object:
    return "unset" if value is None else value


def _other_changes(before: Fleet, after: Fleet) -> list[str]:
    old = as_written(before)
    new = as_written(after)
    changes = [f"{name}: drains and stops." for name in before.managed if name not in after.managed]
    gone = [n for n, own in before.places.items() if own.runtime not in {e.runtime for e in after.places.values()}]
    if gone:
        changes.append(f"Any replicas on {', '.join(gone)} move to {', '.join(after.places)}, unless it is the same.")
        old.pop("clusters", None)
        new.pop("clusters", None)
    for written, fleet in ((old, before), (new, after)):
        for name, declared in fleet.managed.items():
            own = written["deployments"].pop(name)
            if name in before.managed and name in after.managed:
                rest = {key: value for key, value in own.items() if key not in VERSIONED}
                if declared.prefill:
                    rest["prefill"] = {k: v for k, v in own["prefill"].items() if k not in VERSIONED}
                written["deployments"][name] = rest
    text = _changed(old, new)
    if text:
        changes.append(f"With no restart: {text}.")
    return changes


def _check_gateway(file: FleetFile, folder: FleetFolder, before: DesiredState | None) -> None:
    own = file.fleet.gateway
    place = file.draft.place
    if own.ssl_certfile:
        try:
            Tls(own.ssl_certfile, own.ssl_keyfile)
        except SettingsError as error:
            raise SettingsError(f"{place('gateway', 'ssl_certfile')}: {error}") from None
    if before and folder.view():
        for name in AT_START:
            if getattr(own, name) != getattr(before.fleet.gateway, name):
                raise SettingsError(f"{place('gateway', name)}: can change only after `tokenmill down`.")
    elif not before and not folder.view():
        try:
            family = socket.getaddrinfo(own.host, own.port, type=socket.SOCK_STREAM)[0][0]
            socket.create_server((own.host, own.port), family=family).close()
        except (OSError, UnicodeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (")[0]
            raise SettingsError(
                f"{place('gateway', 'port')}: cannot listen on {own.host} port {own.port}: {cause}."
            ) from None


def _check_rules(file: FleetFile, name: str, rules: RolloutRules) -> None:
    key = "workload"
    try:
        workload = None
        if rules.workload:
            workload = load_workload(rules.workload, any_task=True)
        key = "eval"
        if workload and rules.eval:
            load_suite(rules.eval, prove=False)
        if workload and (rules.eval or workload.quality.under_load) and workload.quality.min_score is None:
            raise SettingsError("needs quality.min_score in the workload, or nothing could fail it.")
    except TokenmillError as error:
        raise SettingsError(f"{file.draft.place('deployments', name, 'rollout', key)}: {error}") from None


def propose_undo(folder: FleetFolder, name: str | None, number: int | None) -> ProposedChange:
    before = folder.wanted()
    state = folder.state()
    if not before or before.down:
        raise SettingsError(f"The fleet {folder.name} is not up.")
    name = choose_deployment(state, name)
    deployed = state.deployments[name]
    previous = before.orders.get(name)
    if not previous:
        raise SettingsError(f"{name} is no longer in the fleet file.")
    version = _earlier(name, deployed, number)
    order = DesiredDeployment(
        serial=before.serial + 1, how="undo", spec=version.spec, in_file=previous.in_file, rules=previous.rules
    )
    wanted = msgspec.structs.replace(before, serial=order.serial, orders=before.orders | {name: order})
    change = f"{name}: goes back to v{version.number}: {_differences(deployed.target.spec, version.spec)}."
    return ProposedChange(folder=folder, wanted=wanted, state=state, changes=[change])


def choose_deployment(state: FleetState, name: str | None) -> str:
    if name in state.deployments or (not name and len(state.deployments) == 1):
        return name or next(iter(state.deployments))
    asked = f"There is no deployment {name}. " if name else ""
    raise SettingsError(f"{asked}Give --deployment, one of: {', '.join(state.deployments) or 'there is none'}.")


def _earlier(name: str, deployed: DeploymentState, number: int | None) -> Version:
    others = [each for each in deployed.versions if each.spec.digest != deployed.target.spec.digest]
    if number is not None:
        found = [each for each in others if each.number == number]
        if found:
            return found[0]
        if any(each.number == number for each in deployed.versions):
            raise SettingsError(f"{name} is already as v{number}. See `tokenmill rollout history`.")
        raise SettingsError(f"{name} has no v{number}. See `tokenmill rollout history`.")
    found = [each for each in others if each.outcome in ("stable", "replaced") and each.was_ready]
    if found:
        return found[-1]
    raise SettingsError(f"{name} has no earlier version that served.")
