"""What the chart renders. The `check_*.py` files have what it does on a real node."""

import json
import subprocess
from importlib.metadata import version

import pytest
import yaml

from tests.deployment.kubernetes.release import CHART
from tests.deployment.kubernetes.rendering import (
    container,
    needs_helm,
    objects,
    pods,
    render,
    variables,
)
from volery_services.cli.hosting.settings import Settings
from volery_services.dashboard.web import gateway

ANYONE = [{"podSelector": {}}]
EVERYTHING = {
    "backup": {"enabled": True},
    "pools": {"each": {"kind": "DaemonSet"}, "cloud": {"autoscaling": {"enabled": True}}},
}


def test_the_schema_knows_every_setting():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    known = [definitions[kind]["propertyNames"]["enum"] for kind in ("settings", "agentSettings")]
    charts_own = {"run_as", "hide", "work_dir", "cgroup", "clean", "data_account", "data_dirs"}
    charts_own.add("drain_last_agent")  # A pod is the only agent of its home, and must drain.
    charts_own.add("images")  # `runImages` sets it, with the security context that it needs.
    charts_own |= {"file_store", "file_store_endpoint"}  # They are under `objectStore`.

    assert set().union(*known, charts_own) == {*Settings.model_fields, "log_level"}


def test_the_chart_is_for_this_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("volery")


@needs_helm
def test_only_the_agents_own_values_change_their_pods(tmp_path):
    subprocess.run(["helm", "package", CHART, "--version=9.9.9", "-d", tmp_path], check=True)
    changes = ["image.tag=next", "settings.keep_jobs=1d", "nats.service.port=443"]

    before = pods("agent.image.tag=own")
    after = pods("agent.image.tag=own", *changes, chart=tmp_path / "volery-9.9.9.tgz")

    assert [name for name in before if before[name] == after[name]] == ["agent"]


@needs_helm
def test_each_pod_has_only_the_credentials_that_it_needs():
    mounted = {
        name: [
            item["key"]
            for volume in pod["spec"].get("volumes", ())
            for source in volume.get("projected", {"sources": []})["sources"]
            for item in source["secret"]["items"]
        ]
        for name, pod in pods(values=EVERYTHING).items()
    }

    for pool in ("agent", "agent-each", "agent-cloud"):
        assert mounted.pop(pool) == ["agent.json"]
    assert mounted.pop("controller") == ["client.json"]
    assert mounted.pop("secrets") == []
    assert mounted.pop("nats") == ["service.json", "client.json", "agent.json"]
    assert list(mounted.values()) == [["service.json"]] * 8


@needs_helm
def test_only_stores_and_backups_get_the_object_store():
    store = {"url": "s3://files/a", "existingSecret": "keys"}
    rendered = pods(values=EVERYTHING | {"objectStore": store})

    with_keys = {
        name: (container(pod)["envFrom"], variables(pod)["VOLERY_FILE_STORE"])
        for name, pod in rendered.items()
        if "keys" in json.dumps(pod) or "s3://" in json.dumps(pod)
    }

    given = [{"secretRef": {"name": "keys"}}], "s3://files/a"
    assert with_keys == dict.fromkeys(("store", "backups", "backup"), given)


@needs_helm
def test_only_agents_are_root_and_they_open_only_writable_volumes_to_users():
    mounts = [
        {"name": "a", "mountPath": "/data"},
        {"name": "b", "mountPath": "/sets", "readOnly": "true"},
    ]
    values = [
        f"agent.volumeMounts[{number}].{key}={value}"
        for number, mount in enumerate(mounts)
        for key, value in mount.items()
    ]

    specs = {name: pod["spec"] for name, pod in pods(*values).items()}

    assert [name for name in specs if not specs[name]["securityContext"]["runAsUser"]] == ["agent"]
    assert {"name": "VOLERY_DATA_DIRS", "value": "/data"} in specs["agent"]["containers"][0]["env"]


@needs_helm
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("agents.replicas=2", "agents"),
        ("agent.resources.limits.cpus=2", "cpus"),
        ("services.schedular.replicas=2", "schedular"),
        ("settings.keep_job=1d", "keep_job"),
        ("agent.settings.keep_jobs=1d", "keep_jobs"),
        ("nats.replicas=2", "replicas"),
        ("nats.existingUrl=tls://bus:4222", "existingSecrets.admin: set it"),
        ("pools.GPU.replicas=1", "GPU"),
        ("pools.gpu.replica=1", "replica"),
        ("pools.gpu.sharedCredential=true", "sharedCredential"),
        ("pools.default.replicas=1", "pools.default: that pool's values are under `agent`"),
        ("pools.a.replicas=1,agent.sharedCredential=false", "need agent.sharedCredential"),
        ("pools.a.args={--pool=b}", "pools.a.args: leave out --pool"),
        ("agent.autoscaling.enabled=true,agent.kind=DaemonSet", "cannot be scaled"),
        ("agent.autoscaling.enabled=true,agent.autoscaling.minReplicas=11", "above maxReplicas"),
        ("agent.autoscaling.enabled=true,agent.resources=null", "needs cpu and memory"),
        ("agent.autoscaling.enabled=true,services.dashboard.replicas=0", "needs the dashboard"),
        ("agent.resources.limits.ephemeral-storage=2GB", "2GB is not a quantity"),
        ("dashboard.ingress.enabled=true,networkPolicy.enabled=false", "ingress.host: set it"),
        ("monitoring.serviceMonitor.enabled=true", "networkPolicy.dashboardFrom: say who"),
        ("backup.keep=0", "keep"),
        ("backup=null", "--reset-then-reuse-values"),
        ("nats.service.type=LoadBalancer", "networkPolicy.busFrom: say who"),
    ],
)
def test_a_mistake_in_the_values_is_named(value, complaint):
    refusal = render(value)

    assert refusal.returncode
    assert complaint in refusal.stderr


@needs_helm
def test_rendering_gives_the_same_each_time_and_no_secret():
    first = objects(values=EVERYTHING)

    assert objects(values=EVERYTHING) == first
    assert "Secret" not in {kind for kind, _ in first}
    assert variables(pods()["scheduler"])["VOLERY_REQUIRE_LOG"] == "1"


@needs_helm
def test_only_the_charts_own_tasks_have_a_token_and_only_the_rights_that_they_use():
    specs = {name: pod["spec"] for name, pod in pods(values=EVERYTHING).items()}
    with_token = {name for name in specs if specs[name]["automountServiceAccountToken"]}

    def verbs(*values):
        role = objects(*values).get(("Role", "controller"))
        return role and role["rules"][0]["verbs"]

    assert with_token == {"bootstrap", "secrets", "controller"}
    assert verbs() is None
    assert verbs("agent.replicas=null") == ["list", "patch"]
    assert verbs("agent.kind=DaemonSet") == ["create", "delete", "list"]


@needs_helm
def test_labels_variables_and_spread_reach_the_pods_and_change_no_selector():
    zones = {"topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    labels = {"cost": "ml", "app.kubernetes.io/name": "other"}
    pod = {"pod": {"labels": labels, "topologySpreadConstraints": [zones]}}
    both = {**pod, "envFrom": [{"secretRef": {"name": "site"}}]}

    found = pods(values={"services": {"defaults": both}, "agent": both, "nats": pod})

    for each in found.values():
        assert each["metadata"]["labels"]["cost"] == "ml"
        assert each["metadata"]["labels"]["app.kubernetes.io/name"] == "volery"
    for name in ("scheduler", "agent", "nats"):
        [spread] = found[name]["spec"]["topologySpreadConstraints"]
        assert spread.pop("labelSelector")["matchLabels"]["app.kubernetes.io/component"] == name
        assert spread == {**zones, "maxSkew": 1}
    for name in ("scheduler", "agent"):
        assert container(found[name])["envFrom"] == both["envFrom"]


@needs_helm
def test_the_ingress_publishes_all_of_the_dashboard_but_its_metrics():
    ingress = {"enabled": True, "host": "volery.example"}
    values = {"dashboard": {"ingress": ingress}, "networkPolicy": {"dashboardFrom": ANYONE}}
    application = gateway.application(None, "https://volery.example")._app
    *routes, static = application.routes
    served = [route.path for route in routes]
    served += [f"/{file.name}" for file in static.app.directory.iterdir()]

    [rule] = objects(values=values)["Ingress", "dashboard"]["spec"]["rules"]

    paths = {each["path"]: each["pathType"] for each in rule["http"]["paths"]}
    assert paths.pop("/") == "Exact"
    assert set(paths) == {"/" + path.split("/")[1] for path in served}
    assert (
        "--dashboard-url=https://volery.example"
        in container(pods(values=values)["dashboard"])["args"]
    )


@needs_helm
def test_the_monitoring_objects_hold_the_charts_files_and_find_the_dashboard():
    on = {"enabled": True, "labels": {"release": "prometheus"}}
    monitoring = dict.fromkeys(["serviceMonitor", "prometheusRule", "grafanaDashboard"], on)

    found = objects(values={"monitoring": monitoring, "networkPolicy": {"dashboardFrom": ANYONE}})

    rules, grafana = found["PrometheusRule", "alerts"], found["ConfigMap", "grafana"]
    monitor, service = found["ServiceMonitor", "dashboard"], found["Service", "dashboard"]
    assert rules["spec"] == yaml.safe_load((CHART / "files" / "alerts.yaml").read_text())
    assert grafana["data"]["volery.json"] == (CHART / "files" / "grafana.json").read_text()
    assert (
        monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    )
    assert monitor["spec"]["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert {each["metadata"]["labels"]["release"] for each in (rules, grafana, monitor)} == {
        "prometheus"
    }
