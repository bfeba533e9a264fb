"""What `volery doctor` says about an object store."""

from tests.support.object_store import ObjectStore
from tests.support.waiting import eventually


def test_doctor_tells_a_wrong_key_from_a_sound_store_and_one_out_of_reach(cluster, tmp_path):
    def says(text):
        return eventually(lambda: text in cluster.cli("doctor").stdout)

    with ObjectStore(tmp_path / "s3") as s3:
        cluster.configure(**s3.settings)
        cluster.start_bus()
        cluster.start(
            "others", "serve", "scheduler", "topology", "dashboard", "--dashboard=127.0.0.1:0"
        )
        cluster.start("store", env=s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong"})
        says(b"SignatureDoesNotMatch")
        cluster["store"].stop()
        cluster.start("store", env=s3.env)
        says(b"reaches the object store directly")
        s3.kill()
        says(b"the object store at 127.0.0.1")
