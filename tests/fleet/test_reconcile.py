"""The controller's decisions, on made-up machines."""

import itertools
import random
from collections import Counter

import pytest
from support.worlds import engine, machines

from tokenmill.errors import SettingsError
from tokenmill.fleet.logs import Logs
from tokenmill.fleet.status import read_status
from tokenmill.fleet.waiting import take_down, wait

GPUS = {"hardware": {"big": {"gpu": "h100"}}}
QUICK = {"step": "5s", "samples": 20, "hold": "20s", "timeout": "100s"}


def ready(world, count, version=None):
    return lambda: len(world.replicas("ready", version=version)) == count == len(world.replicas())


def started(world):
    return [(at, launch) for at, launch in world.launches if launch.argv[0] == "engine"]


def bring_up(world, count, **keys):
    fleet = {name: keys.pop(name) for name in ("hardware", "clusters", "regions") if name in keys}
    world.deploy(engine(replicas=count, **keys), **fleet)
    world.until(ready(world, count))


def test_a_replica_is_ready_only_once_it_has_generated_and_the_gateway_routes_to_it(world):
    world.deploy(engine("mute", start_timeout="20s"))
    world.run(19, lambda: not world.replicas("ready", "warm"))
    assert [(each.phase, each.detail) for each in world.replicas()] == [("testing", "no token")]
    world.run(3)
    assert "was not ready within 20 s: no token" in world.deployed.target.trouble("main").fault

    world.has_gateway = False
    world.deploy(engine())
    world.run(10, lambda: not world.replicas("ready", "warm"))
    world.has_gateway = True
    world.until(ready(world, 1))


def test_a_crashing_replica_is_tried_ever_more_rarely_and_a_healthy_one_is_restarted_at_once(world):
    world.deploy(engine("crash", replicas=2))
    world.run(80)
    times = sorted({at for at, _ in started(world)})
    assert [int(b - a - 1.25) for a, b in itertools.pairwise(times)] == [1, 2, 4, 8, 16, 32]

    bring_up(world, 2)
    world.killed.add(world.replicas()[0].id)
    world.run(1)
    assert len(world.replicas("starting")) == 1


def test_an_unhealthy_replica_gets_time_to_recover_and_is_then_replaced(world):
    bring_up(world, 1, restart_after="30s")
    [first] = world.replicas()
    world.sick.add(first.id)
    world.run(25, lambda: first.phase == "unhealthy")
    world.sick.clear()
    world.run(40, lambda: first.phase == "ready")
    world.sick.add(first.id)
    assert 30 < world.until(lambda: ready(world, 1)() and world.replicas() != [first]) < 40


def test_a_replica_stops_only_when_its_requests_have_ended_or_their_time_is_up(world):
    bring_up(world, 3)
    world.open = {each.name_at_gateway: 1 for each in world.replicas()}
    world.deploy(engine(drain="60s"))
    world.run(50, lambda: len(world.processes["local"]) == 4)
    first, second = world.replicas("draining")
    assert world.serving() == 1
    del world.open[first.name_at_gateway]
    world.run(1)
    assert world.replicas("draining") == [second]
    assert 8 < world.until(ready(world, 1)) < 11


@pytest.mark.parametrize("count", [1, 3, 8])
def test_an_update_never_serves_with_fewer_replicas_nor_starts_many_more(world, count):
    bring_up(world, count)
    world.deploy(engine("two", replicas=count))
    most = count + max(1, count // 4)
    live = "starting", "testing", "ready", "warm"
    world.until(ready(world, count, 2), lambda: world.serving() >= count and len(world.replicas(*live)) <= most)
    assert world.outcomes() == ["replaced", "stable"]


@pytest.mark.parametrize("how", ["update", "rollout"])
@pytest.mark.parametrize(("trait", "words"), [("crash", "no good"), ("hang", "never said 200"), ("mute", "no token")])
def test_a_version_that_cannot_load_never_replaces_a_healthy_one(world, how, trait, words):
    bring_up(world, 2)
    before = world.replicas()
    world.deploy(engine(trait, replicas=2, start_timeout="10s"), how)
    world.until(lambda: world.outcomes() == ["stable", "failed"], lambda: world.replicas("ready") == before)
    assert words in world.deployed.versions[1].reason
    world.until(ready(world, 2, 1))


def test_a_version_that_could_never_be_placed_stops_no_old_replica(world):
    world.machines["local"] = machines(1, gpus=2)
    bring_up(world, 2, **GPUS)
    world.deploy(engine("two", replicas=2, resources={"gpus": 4}, rollout={"timeout": "100s"}), **GPUS)
    world.run(90, ready(world, 2, 1))
    assert "0 of the 4 GPUs" in world.deployed.target.trouble("main").unplaced
    world.until(lambda: world.outcomes() == ["stable", "failed"], ready(world, 2, 1))


@pytest.mark.parametrize("how", ["update", "rollout"])
@pytest.mark.parametrize("count", [1, 3])
def test_with_no_spare_gpu_it_recreates_one_at_a_time(world, how, count):
    world.machines["local"] = machines(1, gpus=count)
    bring_up(world, count, **GPUS)
    world.deploy(engine("two", replicas=count, rollout=QUICK), how, **GPUS)
    world.until(
        lambda: world.outcomes() == ["replaced", "stable"],
        lambda: len(world.replicas()) <= count and len(world.replicas("ready", "warm")) >= count - 1,
    )
    world.until(ready(world, count, 2))


@pytest.mark.parametrize(("trait", "how"), [("crash", "update"), ("smoke", "rollout"), ("slow", "rollout")])
def test_a_recreated_version_that_is_bad_gives_the_gpu_back(world, trait, how):
    world.machines["local"] = machines(1, gpus=1)
    bring_up(world, 1, **GPUS)
    world.run(10)
    world.deploy(engine(trait, rollout=QUICK), how, **GPUS)
    world.until(lambda: world.outcomes()[1:] in (["failed"], ["rolled back"]))
    world.until(ready(world, 1, 1))


def test_recreating_can_be_forbidden(world):
    world.machines["local"] = machines(1, gpus=1)
    bring_up(world, 1, **GPUS)
    world.deploy(engine("two", rollout={"recreate": False}), **GPUS)
    world.run(60, ready(world, 1, 1))


def test_a_rollout_passes_each_stage_and_keeps_the_old_version_warm_until_the_new_has_held(world):
    bring_up(world, 4)
    world.deploy(engine("two", replicas=4, rollout=QUICK), "rollout")
    seen, held = {}, []

    def note():
        if rollout := world.deployed.rollout:
            seen[rollout.stage, rollout.step] = world.deployed.shares.get(2, 0)
            held.append(rollout.stage == "hold" and len(world.replicas("warm", version=1)) == 4)
        return world.serving() >= 4

    world.until(ready(world, 4, 2), note)
    assert list(seen) == [
        *[("baseline", 0), ("starting", 0), ("smoke", 0)],
        *[("canary", 0), ("canary", 1), ("full", 1), ("hold", 1)],
    ]
    assert [seen[each] for each in (("smoke", 0), ("canary", 0), ("canary", 1), ("hold", 1))] == [0, 100, 500, 1000]
    assert sum(held) / 4 > 19


def test_a_bad_canary_is_rolled_back_and_up_does_not_push_it_through(world):
    bring_up(world, 2)
    world.deploy(slow := engine("slow", replicas=2, rollout=QUICK), "rollout")
    world.until(lambda: world.outcomes() == ["stable", "rolled back"], lambda: world.deployed.shares.get(2, 0) <= 100)
    assert "median time a token was 50.0 ms against 10.0 ms" in world.deployed.versions[1].reason
    assert "was rolled back, so v1 stays" in world.deploy(slow).warnings[0]
    world.run(10)
    assert ready(world, 2, 1)()


def test_a_canary_with_no_requests_is_not_promoted(world):
    bring_up(world, 1)
    world.has_traffic = False
    world.deploy(engine("two", rollout=QUICK), "rollout")
    assert world.until(lambda: world.outcomes() == ["stable", "rolled back"]) > 100
    assert "each side needs 20" in world.deployed.versions[1].reason


def test_a_smoke_check_counts_against_a_version_only_if_the_stable_one_passes_it(world):
    bring_up(world, 1)
    world.deploy(engine("smoke", rollout=QUICK), "rollout")
    world.until(lambda: world.outcomes() == ["stable", "rolled back"], lambda: 2 not in world.deployed.shares)
    world.deploy(engine("smoke", "two"))
    world.until(ready(world, 1, 3))
    world.deploy(engine("smoke", "three", rollout=QUICK), "rollout")
    world.until(ready(world, 1, 4))


def test_undo_abandons_a_rollout_or_goes_back_and_the_file_does_not_undo_the_undo(world):
    bring_up(world, 1)
    with pytest.raises(SettingsError, match="no earlier version"):
        world.undo()
    world.deploy(second := engine("two"))
    world.until(ready(world, 1, 2))
    world.deploy(third := engine("three", rollout=QUICK), "rollout")
    world.until(lambda: 3 in world.deployed.shares)
    world.undo()
    world.until(ready(world, 1, 2), lambda: world.serving())
    world.undo()
    world.until(ready(world, 1, 4), lambda: world.serving())
    assert "was undone" in world.deploy(third).warnings[0]
    world.run(10, ready(world, 1, 4))
    assert started(world)[-1][1].argv == started(world)[0][1].argv
    world.undo(2)
    world.until(ready(world, 1, 5))
    assert started(world)[-1][1].argv == second["command"]
    assert world.outcomes() == ["replaced", "replaced", "abandoned", "replaced", "stable"]


def test_replicas_go_where_their_class_is_in_order_of_preference_and_within_a_regions_limits(world):
    world.machines = {
        "local": machines(1),
        "ray:a:1": machines(2, "a", gpus=2, gpu="H100") + machines(1, "x", gpus=8, gpu="A10G"),
        "ray:b:1": machines(2, "b", gpus=4, hardware="big"),
        "ray:c:1": machines(1, "c", gpus=8, gpu="H100"),
    }
    regions = {"a": "eu", "b": "eu", "c": "us"}
    fleet = GPUS | {
        "clusters": {name: {"kind": "ray", "address": f"{name}:1", "region": own} for name, own in regions.items()},
        "regions": {"eu": {"max_gpus": 8}},
    }
    world.deploy(engine(replicas=9, selector={"regions": "eu"}), **fleet)
    world.run(10)
    assert Counter(each.machines[0] for each in world.replicas("ready")) == {"a0": 2, "a1": 2, "b0": 2, "b1": 2}
    assert world.deployed.target.trouble("main").unplaced == "it would pass the region eu's max_gpus of 8"

    world.machines["ray:a:1"] = []
    world.until(lambda: Counter(each.cluster for each in world.replicas("ready")) == {"b": 8})
    assert not world.deployed.target.trouble("main").crashes


def test_a_cluster_that_cannot_be_reached_loses_no_replica_and_a_removed_one_is_left_gently(world):
    world.machines = {"local": machines(1), "ray:a:1": machines(1, "a")}
    bring_up(world, 2, clusters={"a": {"kind": "ray", "address": "a:1"}})
    before, world.unreachable = world.replicas(), {"ray:a:1"}
    world.run(200, lambda: world.replicas("ready") == before)
    assert world.state().faults == {"cluster a": "it is away"}
    world.unreachable = set()
    world.deploy(engine(replicas=2))
    world.until(lambda: [each.cluster for each in world.replicas()] == ["local"] * 2, lambda: world.serving() >= 2)


def test_it_scales_to_zero_and_wakes_for_a_request_but_never_shrinks_unseen(world):
    rules = {"kv": "50%", "window": "10s", "scale_down_delay": "20s"}
    world.kv = 0.9
    world.deploy(engine(replicas={"min": 0, "max": 2}, autoscale=rules))
    world.load = 1
    world.until(ready(world, 2))
    world.load, world.kv = 0, None
    world.run(100, ready(world, 2))
    world.kv, world.has_gateway = 0, False
    world.run(100, ready(world, 2))
    world.has_gateway = True
    assert 20 <= world.until(ready(world, 0)) < 30
    assert world.config()["deployments"]["m.v1"]["hold"] == "1800s"
    world.held = 1
    assert world.until(ready(world, 1)) < 4


def test_down_stops_everything_and_keeps_the_history(world):
    bring_up(world, 2)
    world.down()
    assert world.processes == {"local": {}}
    world.deploy(engine("two"))
    world.until(ready(world, 1, 2), lambda: not world.replicas(version=1))


def test_a_controller_that_ends_while_status_is_read_is_not_taken_to_have_left_work(world, monkeypatch):
    bring_up(world, 1)
    take_down(world, False)
    running = [123]

    def slow_view(*_):
        monkeypatch.delattr(world, "view")
        while world.step():
            pass
        running[0] = None

    monkeypatch.setattr(world, "controller", lambda: running[0])
    monkeypatch.setattr(world, "view", slow_view)
    assert wait(world, Logs(world, "controller", 0), print, 30).condition == "down"


def test_down_keeps_the_copies_of_secrets_until_the_gateway_has_drained(world, monkeypatch):
    monkeypatch.setenv("OWN_TOKEN", "hunter2")
    bring_up(world, 1, secrets={"TOKEN": {"env": "OWN_TOKEN"}})
    copy, world.lingering = world.path / "secrets/OWN_TOKEN", {"gateway"}
    take_down(world, False)
    world.run(60, copy.exists)
    world.lingering = set()
    while world.step():
        pass
    assert not copy.exists()


@pytest.mark.parametrize(("trait", "outcome"), [("crash", "failed"), ("smoke", "rolled back")])
def test_status_tells_of_a_bad_version_only_until_down(world, trait, outcome):
    def notes():
        return [note.partition(":")[0] for each in read_status(world).deployments for note in each.notes]

    for number in (2, 3):
        bring_up(world, 1)
        assert notes() == []
        world.deploy(engine(trait, rollout=QUICK), "rollout")
        world.until(lambda number=number: world.outcomes()[number - 1 :] == [outcome])
        assert notes() == [f"v{number} {outcome}"]
        world.down()
    world.deploy(engine(trait, rollout=QUICK))
    world.until(lambda: notes() == [f"v3 {outcome}"])


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_it_never_overfills_a_machine_and_ends_as_the_file_says(world, seed):
    rng, world.machines["local"] = random.Random(seed), machines(2, gpus=2)

    def is_within_capacity():
        used = Counter(launch.machines[0] for launch, *_ in world.processes["local"].values() if launch.machines)
        return max(used.values(), default=0) <= 2

    bring_up(world, 2, **GPUS)
    for number in range(12):
        match rng.choice(["change", "change", "kill", "restart", "gateway"]):
            case "change":
                trait, how = rng.choice(["crash", "slow", "smoke", "", "", ""]), rng.choice(["update", "rollout"])
                world.deploy(engine(trait, str(number), replicas=rng.randint(1, 4), rollout=QUICK), how, **GPUS)
            case "kill":
                world.killed.update(each.id for each in rng.sample(world.replicas(), bool(world.replicas())))
            case "restart":
                world.restart()
            case "gateway":
                world.has_gateway = not world.has_gateway
        world.run(rng.choice([0.25, 1, 5, 20]), is_within_capacity)
    world.has_gateway = True
    world.deploy(engine("last", replicas=4), **GPUS)
    world.until(
        lambda: (
            ready(world, 4)()
            and {launch.argv[-1] for launch, *_ in world.processes["local"].values() if launch.machines} == {"last"}
        ),
        is_within_capacity,
    )


@pytest.mark.parametrize("event", ["update", "larger", "crash"])
def test_a_neighbour_that_wants_more_cannot_take_a_deployments_own_place(world, event):
    world.machines["local"] = machines(1, gpus=3)
    own = engine(replicas=2)
    for count in (1, 3):
        world.apply(deployments={"other": engine(replicas=count), "m": own}, **GPUS)
        world.run(10)
    if event == "crash":
        for _ in range(3):
            world.killed.update(each.id for each in world.replicas() if each.deployment == "m")
            world.run(15)
    else:
        own = engine("two", replicas=2) if event == "update" else engine("two", resources={"gpus": 2})
        world.apply(deployments={"other": engine(replicas=3), "m": own}, **GPUS)
    world.run(60)
    assert world.outcomes()[-1] == "stable"
    assert sum(each.needs.gpus for each in world.replicas("ready") if each.deployment == "m") == 2


def test_an_update_that_could_only_partly_fit_stops_no_old_replica(world):
    world.machines["local"] = machines(1, gpus=4)
    bring_up(world, 4, **GPUS)
    world.deploy(engine("two", replicas=4, resources={"gpus": 2}), **GPUS)
    world.run(60, ready(world, 4, 1))


def test_a_deployment_that_grew_during_its_canary_is_not_left_to_one_new_replica(world):
    keys = {"replicas": "1-8", "autoscale": {"window": "5s"}, "rollout": QUICK | {"steps": "10%", "step": "40s"}}
    bring_up(world, 1)
    world.deploy(engine("two", **keys), "rollout")
    world.until(lambda: 2 in world.deployed.shares)
    world.load = 64
    world.until(lambda: len(world.replicas("ready", version=1)) == 8)
    world.until(
        lambda: world.outcomes()[-1] == "stable",
        lambda: world.deployed.shares[2] <= 125 * len(world.replicas("ready", "warm", version=2)),
    )


def test_a_service_keeps_a_renamed_deployment_until_the_new_one_is_up(world):
    world.deploy(engine(replicas=2), services={"chat": {"deployments": "m"}})
    world.until(ready(world, 2))
    for trait in ("crash", "fine"):
        world.apply(deployments={"n": engine(trait, replicas=2)}, services={"chat": {"deployments": "n"}})
        world.run(30, lambda: world.serving() == 2)
    assert [each.deployment for each in world.replicas()] == ["n", "n"]


@pytest.mark.parametrize("trait", ["slow", "crash"])
def test_what_a_rollout_did_not_pass_is_not_started_by_up_even_after_down(world, trait):
    bring_up(world, 1)
    world.deploy(bad := engine(trait, rollout=QUICK), "rollout")
    world.until(lambda: world.outcomes()[1:] in (["failed"], ["rolled back"]))
    for _ in range(2):
        assert "so v1 stays" in world.deploy(bad).warnings[0]
        world.run(10)
        assert ready(world, 1, 1)()
        world.down()


def test_requests_are_held_long_enough_for_a_slow_model_to_come_back(world):
    world.load_seconds = 120
    bring_up(world, 1)
    assert 360 <= int(world.config()["deployments"]["m.v1"]["hold"].removesuffix("s")) < 370


def test_another_address_of_the_same_ray_head_changes_nothing(world):
    world.machines = {"local": machines(1)} | dict.fromkeys(("ray:auto", "ray:a:1"), machines(1, "a"))
    world.processes["ray:auto"] = world.processes["ray:a:1"] = {}
    bring_up(world, 2, clusters={"a": "ray"})
    before = [each.id for each in world.replicas()]
    world.deploy(engine(replicas=2), clusters={"a": {"kind": "ray", "address": "a:1"}})
    world.run(20, lambda: [each.id for each in world.replicas("ready")] == before)
    assert [each.runtime for each in world.replicas()] == ["ray:a:1"] * 2
