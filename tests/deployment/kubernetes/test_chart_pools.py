"""What the chart renders for pools of agents."""

import json
import math

import pytest

from tests.deployment.kubernetes import keda
from tests.deployment.kubernetes.rendering import container, needs_helm, objects, pods, variables
from volery.messages.pools import PoolSettings
from volery_services.agent.guard.core import offer_of

pytestmark = needs_helm

GIB = 1 << 30
SCALED = {"autoscaling": {"enabled": True}}


def declared(pool):
    setting = variables(pods(values={"pools": {"p": SCALED | pool}})["scheduler"])["VOLERY_POOLS"]
    return PoolSettings.model_validate(json.loads(setting)["p"])


def selects(selector, labels):
    exists = [each["key"] in labels for each in selector.get("matchExpressions", ())]
    return all(exists) and selector["matchLabels"].items() <= labels.items()


def test_only_the_agent_of_a_pool_that_runs_images_is_unconfined():
    found = pods(values={"pools": {"any": {"runImages": True}}})
    own = found["agent-any"]

    assert container(own)["securityContext"]["seccompProfile"] == {"type": "Unconfined"}
    assert variables(own)["VOLERY_IMAGES"] == "true"
    assert "Unconfined" not in json.dumps([own["spec"]["initContainers"], found["agent"]])


def test_a_pool_inherits_what_it_does_not_set_and_changes_no_other():
    agent = {"drainSeconds": 60, "scratch": {"emptyDir": {"sizeLimit": "1Gi"}}}
    claim = {"ephemeral": {"volumeClaimTemplate": {"spec": {}}}}
    gpu = {"image": {"repository": "cuda"}, "gpus": {"count": 2}, "team": "ml", "lend": True}
    gpu |= {"runAsRoot": False, "scratch": claim}

    found = pods(values={"agent": agent, "pools": {"gpu": gpu}})

    assert found["agent"] == pods(values={"agent": agent})["agent"]
    spec, own = found["agent-gpu"]["spec"], container(found["agent-gpu"])
    assert own["image"].startswith("cuda:")
    assert own["resources"]["limits"] == {"cpu": 1, "memory": "2Gi", "nvidia.com/gpu": 2}
    assert {"--pool=gpu", "--team=ml", "--lend", "--drain-on-exit=60s"} <= set(own["args"])
    assert (spec["securityContext"]["runAsUser"], spec["volumes"][0]) == (
        10001,
        {"name": "home", **claim},
    )


def test_each_agent_has_one_budget_and_every_pool_may_reach_every_other():
    values = {"pools": {"a": {}, "b": {}}}
    found = objects(values=values)
    labels = {name: pod["metadata"]["labels"] for name, pod in pods(values=values).items()}
    agents = {"agent", "agent-a", "agent-b"}

    def selected(selector):
        return {name for name in labels if selects(selector, labels[name])}

    for name in agents:
        assert selected(found["PodDisruptionBudget", name]["spec"]["selector"]) == {name}
    policy = found["NetworkPolicy", "pools"]["spec"]
    assert selected(policy["podSelector"]) == agents
    peers = (selected(peer["podSelector"]) for peer in policy["ingress"][0]["from"])
    assert set().union(*peers) == agents


@pytest.mark.parametrize(
    ("value", "name", "replicas"),
    [
        ("agent.replicas=0", "agent", 0),
        ("agent.replicas=null", "agent", None),
        ("agent.autoscaling.enabled=true", "agent", None),
        ("pools.a.replicas=0", "agent-a", 0),
        ("pools.a.replicas=null", "agent-a", None),
        ("pools.a.lend=false", "agent-a", 3),
    ],
)
def test_the_number_of_replicas_is_left_to_an_autoscaler(value, name, replicas):
    assert objects(value)["Deployment", name]["spec"].get("replicas") == replicas


@pytest.mark.parametrize(("budget", "pace"), [(0, 1), ("0%", 1), ("10%", "10%"), (3, 3)])
def test_a_rollout_needs_no_spare_room_whatever_the_budget(budget, pace):
    spec = objects(values={"agent": {"maxUnavailable": budget}})["Deployment", "agent"]["spec"]

    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": pace}


@pytest.mark.parametrize(
    ("agent", "request_", "disks", "cache"),
    [
        ({}, 4 * GIB, [f"{4 * GIB}B"], None),
        ({"resources": {"requests": {"ephemeral-storage": "9G"}}}, "9G", ["9000000000B"], None),
        ({"resources": {"limits": {"ephemeral-storage": "10Gi"}}}, 10 * GIB, [f"{7 * GIB}B"], 2),
        ({"scratch": {"emptyDir": {"sizeLimit": "10Gi"}}}, 10 * GIB, [f"{7 * GIB}B"], 2),
        ({"args": ["--disk=1G"]}, 4 * GIB, ["1G"], None),
        ({"scratch": {"ephemeral": {"volumeClaimTemplate": {}}}}, None, [], None),
    ],
)
def test_an_agent_offers_no_more_disk_than_the_kubelet_allows(agent, request_, disks, cache):
    pod = pods(values={"agent": agent})["agent"]

    own = container(pod)
    assert own["resources"]["requests"].get("ephemeral-storage") == (request_ and str(request_))
    assert [arg[7:] for arg in own["args"] if arg.startswith("--disk=")] == disks
    assert variables(pod).get("VOLERY_CACHE_SIZE") == (cache and f"{cache * GIB}B")


@pytest.mark.parametrize(
    ("limit", "size"), [("200Mi", 200 << 20), ("1.5Gi", 3 << 29), ("900G", 9e11)]
)
def test_a_growing_pool_declares_the_memory_that_its_agents_offer(limit, size):
    pool = declared({"resources": {"limits": {"cpu": "1500m", "memory": limit}}})

    assert (pool.cpus, pool.memory) == (1.5, offer_of(int(size)))


def test_a_growing_pool_declares_what_its_flags_and_values_offer():
    args = ["--label", "a=b=c", "--data=sets=/data", "--resource=licence=2", "--memory=512"]
    gpus = {"count": 1, "resource": "nvidia.com/mig-1g.5gb"}

    pool = declared({"args": [*args, "--cpus", "0.5"], "gpus": gpus, "team": "ml", "lend": True})

    assert pool == PoolSettings(
        max_nodes=10,
        cpus=0.5,
        memory="512M",
        gpus=1,
        disk="4G",
        labels={"a": "b=c", "gpu.mig": "true"},
        resources={"licence": 2},
        data=["sets"],
        team="ml",
        lend=True,
    )


def test_keda_is_admitted_only_for_a_pool_that_it_scales():
    [rule] = objects(values={"agent": SCALED})["NetworkPolicy", "dashboard"]["spec"]["ingress"]

    assert rule["ports"] == [{"port": 4780}]
    assert rule["from"][0]["podSelector"] == {"matchLabels": {"app": "keda-operator"}}
    assert ("NetworkPolicy", "dashboard") not in objects()


@pytest.mark.parametrize("most", [10, 200])
def test_a_pool_that_lacks_one_node_grows_despite_the_autoscalers_tolerance(most):
    values = {"agent": {"autoscaling": {"enabled": True, "maxReplicas": most}}}
    spec = objects(values=values)["ScaledObject", "agent"]["spec"]

    def asked(**metrics):
        return keda.combine(
            spec, {each["name"]: metrics[each["name"]] for each in spec["triggers"]}
        )

    for nodes in range(1, most):
        assert asked(needed=nodes + 1, nodes=nodes) / nodes > 1.1
        assert math.ceil(asked(needed=nodes + 1, nodes=nodes)) <= nodes * 1.11 + 1
        assert [asked(needed=needed, nodes=nodes) for needed in (0, nodes)] == [0, nodes]
