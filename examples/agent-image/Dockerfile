# An agent whose jobs find your packages installed. See docs/compose.md.
ARG VOLERY_IMAGE=volery:local
FROM ${VOLERY_IMAGE}

USER root
COPY . /packages
RUN cd /packages && uv pip install --python /opt/volery --no-cache --compile-bytecode -r requirements.txt
USER 10001:10001
