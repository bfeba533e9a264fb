{{/* Most of these take a part: (dict "root" $ "name" "scheduler" "values" ITS-VALUES). */}}

{{/* Short enough for the longest suffix that Kubernetes adds to a StatefulSet's name. */}}
{{- define "volery.prefix" -}}
{{- $name := contains "volery" .Release.Name | ternary .Release.Name (print .Release.Name "-volery") -}}
{{- if gt (len $name) 40 -}}
{{- $name = print (trunc 33 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name | replace "." "-" -}}
{{- end -}}

{{- define "volery.name" -}}
{{ include "volery.prefix" .root }}-{{ .name }}
{{- end -}}

{{/* A pod's labels name no version, or every upgrade of the chart would replace every agent. */}}
{{- define "volery.selector" -}}
app.kubernetes.io/name: volery
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .name }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{- define "volery.metadata" -}}
metadata:
  name: {{ include "volery.name" . }}{{ .suffix }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "volery.selector" . | nindent 4 }}
    app.kubernetes.io/managed-by: {{ .root.Release.Service }}
    helm.sh/chart: {{ print .root.Chart.Name "-" .root.Chart.Version | replace "+" "_" }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end -}}

{{- define "volery.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* The Secret of this name: service, agent, admin or tls. */}}
{{- define "volery.secret" -}}
{{ get .root.Values.existingSecrets .name | default (include "volery.name" .) }}
{{- end -}}

{{/*
The agents' tag. Left empty, it stays: following the chart's version would restart jobs. One that no
pod could pull does not, so that a mistake at the install can be mended.
*/}}
{{- define "volery.agentTag" -}}
{{- $name := include "volery.name" (dict "root" . "name" "agent") -}}
{{- $tag := include "volery.tag" . -}}
{{- with lookup "apps/v1" .Values.agent.kind .Release.Namespace $name -}}
{{- $image := (first .spec.template.spec.containers).image -}}
{{- range (lookup "v1" "Pod" $.Release.Namespace "").items -}}
{{- $isAlike := and (hasPrefix $name .metadata.name) (eq (first .spec.containers).image $image) -}}
{{- if and $isAlike .status.containerStatuses (first .status.containerStatuses).imageID -}}
{{- $tag = regexFind "[^:/@]+(@.*)?$" $image -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ .Values.agent.image.tag | default $tag }}
{{- end -}}

{{/* Each server by its own name: clients then choose among them, and streams get three copies. */}}
{{- define "volery.servers" -}}
{{- range until (int .Values.nats.replicas) }}
- {{ include "volery.name" (dict "root" $ "name" "nats") }}-{{ . }}.{{ $.Release.Namespace }}.svc
{{- end -}}
{{- end -}}

{{- define "volery.url" -}}
{{- $urls := list -}}
{{- range include "volery.servers" . | fromYamlArray -}}
{{- $urls = append $urls (printf "tls://%s:4747" .) -}}
{{- end -}}
{{ .Values.nats.existingUrl | default (join "," $urls) }}
{{- end -}}

{{/* Where users find the bus. */}}
{{- define "volery.publicUrl" -}}
{{- $service := .Values.nats.service -}}
{{- if .Values.nats.existingUrl -}}
{{ .Values.nats.existingUrl }}
{{- else if $service.hosts -}}
{{- $host := first $service.hosts -}}
{{- $port := $service.port -}}
{{- if eq $service.type "NodePort" -}}
{{- $port = required "nats.service.nodePort: set it, since credentials name the port" $service.nodePort -}}
{{- end -}}
tls://{{ contains ":" $host | ternary (printf "[%s]" $host) $host }}:{{ int $port }}
{{- else -}}
tls://127.0.0.1:4747
{{- end -}}
{{- end -}}

{{/* A workload's selector and its pods, up to the containers. */}}
{{- define "volery.pods" -}}
selector:
  matchLabels:
    {{- include "volery.selector" . | nindent 4 }}
template:
  metadata:
    labels:
      {{- include "volery.selector" . | nindent 6 }}
    {{- with .values.pod.annotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    {{- include "volery.podSpec" . | nindent 4 }}
    topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            {{- include "volery.selector" . | nindent 12 }}
{{- end -}}

{{- define "volery.podSpec" -}}
automountServiceAccountToken: false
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
{{- range $key, $value := omit .values.pod "annotations" }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end -}}

{{/* What every container has. `image` and `resources` override the usual ones. */}}
{{- define "volery.container" -}}
{{- $image := .image | default .root.Values.image -}}
image: {{ print $image.repository ":" ($image.tag | default (include "volery.tag" .root)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{ toJson (.resources | default .values.resources) }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if .values.runAsRoot }}
    add: [SETUID, SETGID, CHOWN, KILL, DAC_OVERRIDE, FOWNER]
    {{- end }}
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

{{- define "volery.probes" -}}
{{ include "volery.liveness" . }}
readinessProbe: {httpGet: {path: /readyz, port: 4790}, periodSeconds: 3, timeoutSeconds: 5}
{{- end -}}

{{- define "volery.liveness" -}}
startupProbe: {httpGet: {path: /healthz, port: 4790}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 90}
livenessProbe: {httpGet: {path: /healthz, port: 4790}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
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

{{- define "volery.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "volery.metadata" . }}
spec:
  maxUnavailable: {{ hasKey .values "maxUnavailable" | ternary .values.maxUnavailable 1 | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "volery.selector" . | nindent 6 }}
{{- end -}}

{{/* A Service from the values in `service`, to the pods' port of the part's name. */}}
{{- define "volery.service" -}}
apiVersion: v1
kind: Service
{{ include "volery.metadata" (merge (pick .service "annotations") .) }}
spec:
  {{- omit .service "annotations" "hosts" "port" "nodePort" | toYaml | nindent 2 }}
  ports:
    - {{ pick .service "port" "nodePort" | merge (dict "name" .name "targetPort" .name) | toJson }}
  selector:
    {{- include "volery.selector" . | nindent 4 }}
{{- end -}}
