"""Pulls and unpacks container images with skopeo and umoci, and finds what a container needs.

Start at `puller`. `files.images` caches the result, `launch.containers` plans a rank's container,
and `keeper.container` enters it.
"""
