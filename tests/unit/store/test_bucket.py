"""The addresses that are signed for Amazon S3. Signing sends nothing."""

import pytest

from volery_services.store.bucket import client_maker


@pytest.mark.parametrize(
    ("bucket", "address"),
    [
        ("plain", "https://plain.s3.eu-north-1.amazonaws.com/key"),
        # Amazon's certificate does not cover a host name with more dots.
        ("with.dots", "https://s3.eu-north-1.amazonaws.com/with.dots/key"),
    ],
)
def test_an_address_names_the_region_of_its_bucket(bucket, address, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
    client = client_maker(None)(region_name="eu-north-1", **keys)

    url = client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "key"})

    assert url.partition("?")[0] == address


def test_an_endpoint_from_amazons_own_settings_gets_the_bucket_in_its_path(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://objects:3900")
    client = client_maker(None)(aws_access_key_id="a", aws_secret_access_key="b")

    url = client.generate_presigned_url("get_object", {"Bucket": "volery", "Key": "key"})

    assert url.partition("?")[0] == "http://objects:3900/volery/key"
