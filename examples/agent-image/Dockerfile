# An agent whose jobs find your packages installed. See docs/compose.md.
ARG VOLERY_IMAGE=volery:local
FROM ${VOLERY_IMAGE}

USER root
COPY . /packages
# The agent uses the same environment. The check fails the build if a package that it needs was replaced.
RUN cd /packages && uv pip install --python /opt/volery --no-cache --compile-bytecode -r requirements.txt \
    && uv pip check --python /opt/volery
USER 10001:10001
