"""What the chart renders. `checks.py` has what it does on a real node."""

import json
import shutil
import subprocess
from importlib.metadata import version

import pytest
import yaml

from tests.deployment.kubernetes.release import CHART
from volery_services.cli.hosting.settings import Settings

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="not installed: helm")

# Generating keys would take most of the time.
SECRETS = [f"existingSecrets.{name}=mine" for name in ("service", "agent", "admin", "tls")]


def render(*values, chart=CHART):
    flags = [f"--set={value}" for value in values]
    return subprocess.run(
        ["helm", "template", "volery", chart, *flags], capture_output=True, text=True
    )


def pods(*values, chart=CHART):
    documents = filter(None, yaml.safe_load_all(render(*SECRETS, *values, chart=chart).stdout))
    return {
        each["metadata"]["name"].removeprefix("volery-"): each["spec"]["template"]
        for each in documents
        if "template" in each["spec"]
    }


def test_the_schema_knows_every_setting():
    definitions = json.loads((CHART / "values.schema.json").read_text())["definitions"]
    known = [definitions[kind]["propertyNames"]["enum"] for kind in ("settings", "agentSettings")]
    charts_own = {"run_as", "hide", "work_dir", "cgroup", "clean", "data_account", "data_dirs"}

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
            for volume in pod["spec"]["volumes"]
            for source in volume.get("projected", {"sources": []})["sources"]
            for item in source["secret"]["items"]
        ]
        for name, pod in pods().items()
    }

    assert mounted.pop("agent") == ["agent.json"]
    assert mounted.pop("nats") == ["service.json", "client.json", "agent.json"]
    assert list(mounted.values()) == [["service.json"]] * 6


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
        ("existingSecrets.tls=absent", "no Secret absent with a ca.crt"),
        ("nats.service.type=LoadBalancer", "networkPolicy.busFrom: say who"),
    ],
)
def test_a_mistake_in_the_values_is_named(value, complaint):
    refusal = render(value)

    assert refusal.returncode
    assert complaint in refusal.stderr


@needs_helm
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_the_chart_begins_a_log_only_at_the_install(is_upgrade):
    flags = [f"--set={value}" for value in SECRETS]
    flags.append(f"--is-upgrade={json.dumps(is_upgrade)}")
    rendered = subprocess.check_output(["helm", "template", "volery", CHART, *flags])
    containers = {
        container["name"]: container
        for document in filter(None, yaml.safe_load_all(rendered))
        if document["kind"] in ("Job", "Deployment")
        for container in document["spec"]["template"]["spec"]["containers"]
    }

    assert {"name": "VOLERY_REQUIRE_LOG", "value": "1"} in containers["scheduler"]["env"]
    assert ("bootstrap" in containers) == (not is_upgrade)
