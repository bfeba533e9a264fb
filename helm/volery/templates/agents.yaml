{{/*
Any change to these pods replaces them, so nothing in them follows the control plane's version or
settings. A flag that release 0.1.0 lacks is given only if a value asks for it, since a pool's image
may be older than the chart.
*/}}
{{- range $pool, $agent := include "volery.pools" . | fromJson }}
{{- $scratch := include "volery.scratch" $agent | fromJson }}
{{- $settings := deepCopy $agent.settings }}
{{- with $scratch.cache }}
{{- $_ := merge $settings (dict "cache_size" (printf "%dB" (int64 .))) }}
{{- end }}
{{- if $agent.runImages }}
{{- if semverCompare "<1.30.0-0" $.Capabilities.KubeVersion.Version }}
{{- $unconfined := dict "container.apparmor.security.beta.kubernetes.io/agent" "unconfined" }}
{{- $_ := set $agent.pod "annotations" (merge $unconfined ($agent.pod.annotations | default dict)) }}
{{- end }}
{{- $_ := set $settings "images" true }}
{{- end }}
{{- $part := dict "root" $ "name" $agent.component "values" $agent "settings" $settings "credentials" (list "agent") }}
{{- $repository := $agent.image.repository | default $.Values.image.repository }}
{{- $_ := set $part "image" (dict "repository" $repository "tag" (include "volery.agentTag" $part) "pullPolicy" $agent.image.pullPolicy) }}
{{- $_ := set $part "resources" (include "volery.agentResources" $agent | fromJson) }}
{{- $_ := set $part "podLabels" (dict "volery/pool" $pool) }}
{{- $shared := list
  (dict "name" "shared-memory" "mountPath" "/dev/shm")
  (dict "name" "home" "mountPath" "/var/tmp" "subPath" "work")
}}
{{- $writable := list }}
{{- range $agent.volumeMounts }}
{{- if not .readOnly }}
{{- $writable = append $writable .mountPath }}
{{- end }}
{{- end }}
{{- $named := list }}
{{- range $agent.env }}
{{- $named = append $named .name }}
{{- end }}
{{- $pace := regexMatch "^0+%?$" (toString $agent.maxUnavailable) | ternary 1 $agent.maxUnavailable | toJson }}
---
apiVersion: apps/v1
kind: {{ $agent.kind }}
{{ include "volery.metadata" $part }}
spec:
  {{- if eq $agent.kind "Deployment" }}
  {{- if not (or $agent.autoscaling.enabled (kindIs "invalid" $agent.replicas)) }}
  replicas: {{ int $agent.replicas }}
  {{- end }}
  # An old pod goes first, since agents may hold all the CPUs or GPUs that a new one could have.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ $pace }}}
  progressDeadlineSeconds: {{ add $agent.drainSeconds 630 }}
  {{- else }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ $pace }}}
  {{- end }}
  {{- include "volery.pods" $part | nindent 2 }}
      terminationGracePeriodSeconds: {{ add $agent.drainSeconds 30 }}  {{- /* Evicting takes up to 25 s. */}}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      initContainers:
        - name: prepare
          {{- include "volery.container" $part | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              {{- if $agent.runAsRoot }}
              # Volumes start out open to all, which would let a job replace the agent's files or another job's.
              chmod 700 /var/lib/volery
              chmod 1777 /tmp /var/tmp /dev/shm
              {{- end }}
              {{- if $scratch.request }}
              # The agent keeps 256 MiB more free than the kubelet demands, unless its settings say otherwise.
              size=`stat -f -c '%b * %S' /var/lib/volery`
              echo "min_free_disk = '$$(($size / 1048576 * {{ int $agent.evictionPercent }} / 100 + 256))M'" >/var/lib/volery/volery.toml
              {{- end }}
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
            {{- toYaml $shared | nindent 12 }}
      containers:
        - name: agent
          {{- include "volery.container" (merge (dict "isUnconfined" $agent.runImages) $part) | nindent 10 }}
          {{- include "volery.probes" . | nindent 10 }}
          # Process 1 ignores SIGTERM until it has a handler. So a pod that is stopped as it starts
          # would take jobs for its whole grace period. The handler is there once port 4790 listens.
          lifecycle:
            preStop:
              exec:
                command: [sh, -c, "for _ in `seq 180`; do grep -q ':12B6 0*:0000 0A' /proc/net/tcp && break; sleep 1; done"]
          args:
            - serve
            - agent
            - --name=$(POD_NAME)
            - --host=$(HOST_NAME)
            - --address=$(POD_ADDRESS)
            - --gpus={{ int $agent.gpus.count }}
            - --drain-on-exit={{ int $agent.drainSeconds }}s
            {{- if and $scratch.request (not (include "volery.flags" $agent | fromJson).disk) }}
            - --disk={{ int64 $scratch.disk }}B
            {{- end }}
            {{- if ne $pool "default" }}
            - --pool={{ $pool }}
            {{- end }}
            {{- with $agent.team }}
            - --team={{ . }}
            {{- if $agent.lend }}
            - --lend
            {{- end }}
            {{- end }}
            {{- range $agent.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "volery.env" $part | nindent 12 }}
            - {name: VOLERY_RUN_AS, value: submitter}
            - {name: VOLERY_CLEAN, value: "/tmp:/var/tmp:/dev/shm:/dev/mqueue"}
            - {name: VOLERY_DATA_DIRS, value: {{ join ":" $writable | quote }}}
            {{- if $agent.runAsRoot }}
            - {name: VOLERY_DATA_ACCOUNT, value: "10001"}
            {{- else if not (has "VOLERY_HIDE" $named) }}
            - {name: VOLERY_HIDE, value: /etc/volery}
            {{- end }}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: HOST_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- if not $agent.gpus.count }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}  {{- /* CUDA images ask for all the host's. */}}
            {{- end }}
            {{- range $agent.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
            {{- concat $shared $agent.volumeMounts | toYaml | nindent 12 }}
      volumes:
        {{- include "volery.volumes" $part | nindent 8 }}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ quote $agent.sharedMemory }}}}
        {{- range $agent.volumes }}
        - {{ toJson . }}
        {{- end }}
{{- if eq $agent.kind "Deployment" }}
---
{{ include "volery.budget" $part }}
{{- end }}
{{- end }}
