{{/* Any change to these pods replaces them, so nothing in them follows the control plane's version or settings. */}}
{{- $agent := .Values.agent }}
{{- if $agent.sharedCredential }}
{{- $part := dict "root" . "name" "agent" "values" $agent "settings" $agent.settings "credentials" (list "agent") }}
{{- $repository := $agent.image.repository | default .Values.image.repository }}
{{- $_ := set $part "image" (dict "repository" $repository "tag" (include "volery.agentTag" .) "pullPolicy" $agent.image.pullPolicy) }}
{{- if $agent.gpus.count }}
{{- $_ := set $part "resources" (merge (dict "limits" (dict $agent.gpus.resource $agent.gpus.count)) ($agent.resources | default dict)) }}
{{- end }}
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
apiVersion: apps/v1
kind: {{ $agent.kind }}
{{ include "volery.metadata" $part }}
spec:
  {{- if eq $agent.kind "Deployment" }}
  replicas: {{ int $agent.replicas }}
  {{- else }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  {{- end }}
  {{- include "volery.pods" $part | nindent 2 }}
      terminationGracePeriodSeconds: {{ add $agent.drainSeconds 30 }}  {{- /* Evicting takes up to 25 s. */}}
      {{- with $agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if $agent.runAsRoot }}
      initContainers:
        # Volumes start out open to all, which would let a job replace the agent's files or another job's.
        - name: permissions
          {{- include "volery.container" $part | nindent 10 }}
          command: [sh, -c, chmod 700 /var/lib/volery && chmod 1777 /tmp /var/tmp /dev/shm]
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
            {{- toYaml $shared | nindent 12 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "volery.container" $part | nindent 10 }}
          {{- include "volery.probes" . | nindent 10 }}
          args:
            - serve
            - agent
            - --name=$(POD_NAME)
            - --host=$(HOST_NAME)
            - --address=$(POD_ADDRESS)
            - --gpus={{ int $agent.gpus.count }}
            - --drain-on-exit={{ int $agent.drainSeconds }}s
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
            {{- else }}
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
