# Lets the agents run jobs in container images. docs/images.md says what that grants.
#
#   echo COMPOSE_FILE=docker-compose.yml:deploy/compose/images.yml >>.env
services:
  agent:
    # Docker's own profiles refuse user namespaces and mounts. No capability is added.
    security_opt:
      - seccomp=deploy/compose/seccomp.json
      - apparmor=unconfined
    environment:
      VOLERY_IMAGES: "true"
