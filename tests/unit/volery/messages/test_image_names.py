"""Images are named as in Docker, and options that cannot work with one are refused by name."""

import pytest

from volery.draft import Draft
from volery.errors import VoleryError
from volery.functions.jobs import draft_of
from volery.messages.image_names import ImageName

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("debian", ("docker.io", "library/debian", "latest", None)),
        ("docker://team/tool:1.2", ("docker.io", "team/tool", "1.2", None)),
        ("localhost/tool", ("localhost", "tool", "latest", None)),
        ("[::1]:5000/a/b_c:v1", ("[::1]:5000", "a/b_c", "v1", None)),
        (f"example.com:443/tool@{DIGEST}", ("example.com:443", "tool", None, DIGEST)),
        (f"example.com/tool:1@{DIGEST}", ("example.com", "tool", "1", DIGEST)),
        ("oci:/srv/images:tool:1", (None, "/srv/images", "tool:1", None)),
        (f"oci:/srv/a@b@{DIGEST}", (None, "/srv/a@b", None, DIGEST)),
    ],
)
def test_a_name_is_split_into_its_parts(text, parts):
    assert ImageName.parse(text) == parts


def test_a_relative_layout_starts_from_the_submitters_folder(tmp_path):
    assert (
        Draft.of({"image": "oci:built:v1"}, base=tmp_path).spec.image == f"oci:{tmp_path}/built:v1"
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"image": name}, "image: expected a name such as")
            for name in ("", "--help", "a b", "tool:", "https://example.com/a", "a/../b", "a\n")
        ),
        ({"image": "Tool"}, "lower case"),
        ({"image": "tool@sha256:12"}, "64 hexadecimal digits"),
        ({"image": "tool", "requirements": "r.txt"}, "requirements: cannot be combined with image"),
        ({"image": "tool", "project": "."}, "project: cannot be combined with image"),
        ({"image": "tool", "packages": ""}, "cannot be combined with requirements"),
        ({"image": "tool", "cwd": "/"}, "cwd: the node's / cannot be mounted"),
        ({"image": "tool", "entrypoint": "", "command": []}, "a job needs a program"),
        ({"image": "oci:/a", "image_secret": "LOGIN"}, "needs no login"),
        ({"image_secret": "LOGIN"}, "image_secret: needs image too"),
        ({"entrypoint": ""}, "entrypoint: needs image too"),
        (
            {"image": "a", "entrypoint": "sh", "command": ["-c", "cat {line}"], "each_line": ["x"]},
            "a line would run as code",
        ),
    ],
)
def test_what_cannot_work_is_refused(fields, message):
    with pytest.raises(VoleryError, match=message):
        Draft.of({"command": ["true"]} | fields)


def test_python_calls_are_refused():
    with pytest.raises(VoleryError, match="image: cannot be set for Python functions"):
        draft_of({"image": "tool"})
