{{/* A workload's selector and its pods, up to the containers. */}}
{{- define "volery.pods" -}}
selector:
  matchLabels:
    {{- include "volery.selector" . | nindent 4 }}
template:
  {{- include "volery.podMetadata" . | nindent 2 }}
  spec:
    {{- include "volery.podSpec" . | nindent 4 }}
    {{- $own := dict "labelSelector" (dict "matchLabels" (include "volery.selector" . | fromYaml)) }}
    {{- $spread := list }}
    {{- range dig "topologySpreadConstraints" (list (dict "topologyKey" "kubernetes.io/hostname")) .values.pod }}
    {{- $spread = merge (deepCopy .) (hasKey . "labelSelector" | ternary dict $own) (dict "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") | append $spread }}
    {{- end }}
    topologySpreadConstraints: {{ toJson $spread }}
{{- end -}}

{{/* The chart's own labels win, since Services and network policies select by them. */}}
{{- define "volery.podMetadata" -}}
metadata:
  labels:
    {{- merge (include "volery.selector" . | fromYaml) (.podLabels | default dict) (.values.pod.labels | default dict) | toYaml | nindent 4 }}
  {{- with .values.pod.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end -}}

{{/* Only a part with `rules` has a token, which is that of its own service account. */}}
{{- define "volery.podSpec" -}}
automountServiceAccountToken: {{ not (empty .rules) }}
enableServiceLinks: false  {{- /* Their VOLERY_ variables could be taken for settings. */}}
securityContext:
  seccompProfile: {type: RuntimeDefault}
  {{- if .values.runAsRoot }}
  runAsUser: 0
  runAsGroup: 0
  {{- else }}
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  {{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- $pod := omit .values.pod "labels" "annotations" "topologySpreadConstraints" }}
{{- if .rules }}
{{- $_ := set $pod "serviceAccountName" (include "volery.name" .) }}
{{- end }}
{{- range $key, $value := $pod }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end -}}

{{/* What every container has. `image` and `resources` override the usual ones. */}}
{{- define "volery.container" -}}
{{- $image := .image | default .root.Values.image -}}
image: {{ print $image.repository ":" ($image.tag | default (include "volery.tag" .root)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson (.resources | default .values.resources) }}
{{- with .values.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  {{- if .isUnconfined }}  {{- /* The runtime's profiles refuse user namespaces and mounts. */}}
  seccompProfile: {type: Unconfined}
  {{- if semverCompare ">=1.30.0-0" .root.Capabilities.KubeVersion.Version }}
  appArmorProfile: {type: Unconfined}
  {{- end }}
  {{- end }}
  capabilities:
    drop: [ALL]
    {{- if .values.runAsRoot }}
    add: [SETUID, SETGID, CHOWN, KILL, DAC_OVERRIDE, FOWNER]
    {{- end }}
{{- end -}}

{{/* A container of one of the chart's own tasks. `args` are its name and its one argument. */}}
{{- define "volery.task" -}}
name: {{ first .args }}
{{ include "volery.container" . }}
command: [python, -m, volery_services.kubernetes]
args: {{ toJson .args | replace "$" "$$" }}
env:
  {{- include "volery.env" . | nindent 2 }}
{{- end -}}

{{/* A Job with the pod `template`. That cannot be changed, so another one makes another Job. */}}
{{- define "volery.job" -}}
apiVersion: batch/v1
kind: Job
{{ include "volery.metadata" (merge (dict "suffix" (print "-" (sha256sum .template | trunc 6))) .) }}
spec:
  template:
    {{- .template | nindent 4 }}
{{- end -}}

{{/* The variables of a Volery process, with its `settings`. Kubernetes reads $$ as $. */}}
{{- define "volery.env" -}}
- {name: VOLERY_HOME, value: /var/lib/volery}
- {name: VOLERY_CREDENTIALS, value: /etc/volery}
- {name: VOLERY_URL, value: {{ include "volery.url" .root | quote }}}
- {name: VOLERY_HEALTH, value: "0.0.0.0:4790"}
{{- range $key, $value := .settings }}
- name: VOLERY_{{ upper $key }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end -}}

{{/* Gives a part the object store's settings and credentials. It changes the part, and prints nothing. */}}
{{- define "volery.useBucket" -}}
{{- $store := .root.Values.objectStore | default dict }}
{{- if $store.url }}
{{- $_ := set . "settings" (merge (dict "file_store" $store.url "file_store_endpoint" $store.endpoint) (.settings | default dict)) }}
{{- with $store.existingSecret }}
{{- $_ := set $.values "envFrom" (append ($.values.envFrom | default list) (dict "secretRef" (dict "name" .))) }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "volery.probes" -}}
{{ include "volery.liveness" . }}
readinessProbe: {httpGet: {path: /readyz, port: 4790}, periodSeconds: 3, timeoutSeconds: 5}
{{- end -}}

{{/* Without a grace period of its own, a probe would wait for as long as a hung agent may drain. */}}
{{- define "volery.liveness" -}}
startupProbe: {httpGet: {path: /healthz, port: 4790}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 90, terminationGracePeriodSeconds: 10}
livenessProbe: {httpGet: {path: /healthz, port: 4790}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6, terminationGracePeriodSeconds: 10}
{{- end -}}

{{- define "volery.mounts" -}}
- {name: home, mountPath: /var/lib/volery}
- {name: tmp, mountPath: /tmp}
- {name: credentials, mountPath: /etc/volery, readOnly: true}
{{- end -}}

{{- define "volery.credentialFile" -}}
{{ eq . "admin" | ternary "client" . }}.json
{{- end -}}

{{/* The part's `credentials` and no others, even if one existing Secret holds them all. */}}
{{- define "volery.volumes" -}}
{{- if not .claimsHome -}}
- {{ .values.scratch | default (dict "emptyDir" dict) | merge (dict "name" "home") | toJson }}
{{ end -}}
- {name: tmp, emptyDir: {}}
- name: credentials
  projected:
    defaultMode: 0400
    sources:
      {{- range .credentials }}
      {{- $file := include "volery.credentialFile" . }}
      - secret:
          name: {{ include "volery.secret" (dict "root" $.root "name" .) | quote }}
          items: [{key: {{ $file }}, path: {{ $file }}}]
      {{- end }}
{{- end -}}
