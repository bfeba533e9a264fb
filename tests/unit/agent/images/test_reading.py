"""What the node concludes from an image's index and layers, and from skopeo's messages."""

import gzip

import pytest

from tests.support.images import Layout, entry, layer
from volery.errors import VoleryError
from volery.messages.image_names import ImageName
from volery_services.agent.images import cdi, layers, manifests, tools
from volery_services.agent.images.manifests import Descriptor, Platform
from volery_services.agent.node.gpus import Gpus

KIB = 1024


def test_of_an_index_the_plainest_image_for_the_platform_is_chosen():
    platforms = [("unknown", "unknown", None), ("linux", "amd64", "v3"), ("linux", "amd64", None)]
    index = [
        Descriptor(
            digest=f"sha256:{n:064}",
            size=1,
            platform=Platform(os=system, architecture=architecture, variant=variant),
        )
        for n, (system, architecture, variant) in enumerate(platforms)
    ]

    assert manifests.choose(index, Platform(architecture="amd64")) is index[2]
    with pytest.raises(
        tools.ImageError, match="it is for linux/amd64, and the node is linux/arm64"
    ):
        manifests.choose(index, Platform(architecture="arm64"))


def test_a_layer_is_measured_in_blocks_with_the_folders_that_it_implies(tmp_path):
    (path := tmp_path / "layer").write_bytes(layer(entry("a/b/c", bytes(5 * KIB)), entry("a/d")))

    assert layers.measure([str(path)], 1 << 30) == 4 * KIB * (1 + 2 + 2 + 1)


def test_a_layer_that_hides_files_after_a_bad_header_is_refused(tmp_path):
    first, hidden = (gzip.decompress(layer(entry(name, b"x"))) for name in ("first", "hidden"))
    (path := tmp_path / "layer").write_bytes(gzip.compress(first[:KIB] + b"?" * 512 + hidden))

    with pytest.raises(ValueError, match="there is more after its end"):
        layers.measure([str(path)], 1 << 30)


@pytest.mark.parametrize(
    ("message", "kind", "words"),
    [
        ("manifest unknown: manifest unknown", tools.ImageError, "does not exist"),
        ("requested access to the resource is denied", tools.ImageError, "--image-secret"),
        ("x509: certificate signed by unknown authority", tools.ImageError, "no valid TLS"),
        ("received unexpected HTTP status: 503 Service Unavailable", tools.OutageError, "503"),
        ("toomanyrequests: You have reached your pull rate limit", tools.OutageError, "limit"),
        ("dial tcp 127.0.0.1:404: connect: connection refused", tools.OutageError, "refused"),
    ],
)
def test_only_a_failure_that_may_pass_is_retried(message, kind, words):
    name = "127.0.0.1:404/denied:403"
    output = f'level=fatal msg="Error parsing image name \\"docker://{name}\\": {message}"'

    error = tools.skopeo_error(output, ImageName.parse(name), has_login=False)

    assert (type(error), words in str(error)) == (kind, True)


@pytest.mark.parametrize(
    ("devices", "place"),
    [("devices:\n\t- name: 0", "line 3"), ("devices:\n- {}", "devices.0.name")],
)
def test_an_invalid_cdi_file_is_refused_with_the_place(tmp_path, devices, place):
    (tmp_path / "nvidia.yaml").write_text(f"kind: nvidia.com/gpu\n{devices}")

    with pytest.raises(VoleryError, match=f"nvidia.yaml is invalid at {place};"):
        cdi.edits_for(["0"], Gpus(), [str(tmp_path)])


def test_a_layout_says_that_it_needs_a_tag_or_where_its_index_is_malformed(tmp_path):
    layout = Layout(tmp_path)
    for tag in "ab":
        layout.image(tag)
    with pytest.raises(tools.ImageError, match=r"it needs a tag.*are: a, b"):
        manifests.digest_in_layout(tmp_path, None)

    (tmp_path / "index.json").write_text('{"manifests": [],\n}')
    with pytest.raises(tools.ImageError, match=r"its index\.json is malformed .*line 2"):
        manifests.digest_in_layout(tmp_path, "a")


def test_skopeos_cause_does_not_blame_a_valid_name():
    said = r'level=fatal msg="Error parsing image name \"docker://host/a:1\": manifest unknown"'

    assert tools.cause_in(said) == "manifest unknown"
