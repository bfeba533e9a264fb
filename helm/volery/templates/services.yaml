{{- range $name, $_ := omit .Values.services "defaults" "controller" }}
{{- $values := include "volery.serviceValues" (dict "root" $ "name" $name) | fromJson }}
{{- $settings := deepCopy $.Values.settings }}
{{- if eq $name "scheduler" }}
{{- with merge ($settings.pools | default dict) (include "volery.growingPools" $ | fromJson) }}
{{- $_ := set $settings "pools" . }}
{{- end }}
{{- end }}
{{- $part := dict "root" $ "name" $name "values" $values "settings" $settings "credentials" (list "service") }}
{{- if eq $name "store" }}
{{- include "volery.useBucket" $part }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "volery.metadata" $part }}
spec:
  replicas: {{ int $values.replicas }}
  # On a full cluster, a new pod has room only once an old one has gone.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  {{- include "volery.pods" $part | nindent 2 }}
      containers:
        - name: {{ $name }}
          {{- include "volery.container" $part | nindent 10 }}
          {{- if eq $name "dashboard" }}
          {{- include "volery.liveness" . | nindent 10 }}
          {{- /* Without the bus it must stay in its Service, to say so. */}}
          readinessProbe: {tcpSocket: {port: dashboard}, periodSeconds: 3}
          args: [serve, dashboard, "--dashboard=0.0.0.0:4780", {{ print "--dashboard-url=" (include "volery.dashboardUrl" $) | quote }}]
          ports: [{name: dashboard, containerPort: 4780}]
          {{- else }}
          {{- include "volery.probes" . | nindent 10 }}
          args: [serve, {{ $name }}]
          {{- end }}
          env:
            {{- include "volery.env" $part | nindent 12 }}
            {{- if eq $name "scheduler" }}
            # Only bootstrap.yaml begins a log, so a lost volume cannot pass for a new cluster.
            - {name: VOLERY_REQUIRE_LOG, value: "1"}
            {{- end }}
            {{- range $values.env }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
      volumes:
        {{- include "volery.volumes" $part | nindent 8 }}
---
{{ include "volery.budget" $part }}
{{- end }}
---
{{ include "volery.service" (dict "root" . "name" "dashboard" "service" .Values.dashboard.service) }}
