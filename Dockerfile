# One image for every service and for agents. See docs/compose.md.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS libraries
WORKDIR /inputs
# The brackets make the folder optional. If it holds wheels, no package index is asked.
COPY requirements.lock build-requirements.lock wheel[s] ./
RUN if ls ./*.whl >/dev/null 2>&1; then export PIP_NO_INDEX=1 PIP_FIND_LINKS=/inputs; fi \
    && mkdir /flags && if [ -n "${PIP_NO_INDEX:-}" ]; then touch /flags/offline; fi \
    && locked='install --quiet --no-cache-dir --no-compile --ignore-installed --require-hashes --only-binary :all:' \
    && python -m pip $locked --target /builder -r build-requirements.lock \
    && python -m venv --without-pip --system-site-packages /opt/volery \
    && python -m pip --python /opt/volery $locked -r requirements.lock \
    && find /opt/volery/lib/*/site-packages/numpy /opt/volery/lib/*/site-packages/scipy \
        -name tests -prune -exec rm -r {} + \
    && python -m compileall -q -j 0 /opt/volery/lib

FROM libraries AS package
WORKDIR /source
COPY pyproject.toml README.md ./
COPY shared shared
COPY services services
RUN PYTHONPATH=/builder python -m hatchling build --target wheel \
    && /opt/volery/bin/uv pip install --no-cache --no-index --no-deps --python /opt/volery \
        --prefix /package dist/*.whl \
    && python -m compileall -q -j 0 -s /package -p /opt/volery /package/lib

FROM ${BASE_IMAGE}
# Agents need these three for jobs in images. A build from wheels asks no index, so its base must have them.
COPY --from=libraries /flags /tmp/flags
RUN if [ ! -e /tmp/flags/offline ]; then \
        apt-get -qq update \
        && DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends bubblewrap skopeo umoci \
        && rm -r /var/lib/apt/lists/*; \
    fi \
    && rm -r /tmp/flags
# The base has no bytecode, and on a read-only root every process would compile its imports anew.
# Guests are listed because `whoami` and `ssh` fail for a uid that is not.
RUN python -m compileall -q -j 0 -x '/(idlelib|lib2to3|site-packages|test|tkinter|turtledemo)/' \
        "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo volery:x:10001:10001::/var/lib/volery:/bin/sh >>/etc/passwd \
    && echo volery:x:10001: >>/etc/group \
    && for uid in $(seq 20000 20999) $(seq 2000000000 2000000999); do \
        echo "volery-guest-$uid:x:$uid:$uid::/tmp:/bin/sh" >>/etc/passwd; \
        echo "volery-guest-$uid:x:$uid:" >>/etc/group; \
    done \
    && install -d -m 711 /var/lib/volery-jobs \
    && install -d -o 10001 -g 10001 /var/lib/volery /data /etc/volery/services /etc/volery/agents /etc/volery/admin \
        /etc/volery/bucket
COPY --from=libraries /opt/volery /opt/volery
COPY --from=package /package /opt/volery
# A container may run images only with the settings in docs/images.md, which turn this on.
ENV PATH=/opt/volery/bin:$PATH VOLERY_HOME=/var/lib/volery VOLERY_IMAGES=false
USER 10001:10001
WORKDIR /var/lib/volery
ENTRYPOINT ["volery"]
CMD ["--help"]
