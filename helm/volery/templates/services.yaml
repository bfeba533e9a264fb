{{- range $name, $own := omit .Values.services "defaults" }}
{{- $values := mergeOverwrite (deepCopy $.Values.services.defaults) $own }}
{{- $part := dict "root" $ "name" $name "values" $values "settings" $.Values.settings "credentials" (list "service") }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "volery.metadata" $part }}
spec:
  replicas: {{ int $values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- include "volery.pods" $part | nindent 2 }}
      containers:
        - name: {{ $name }}
          {{- include "volery.container" $part | nindent 10 }}
          {{- if eq $name "dashboard" }}
          {{- include "volery.liveness" . | nindent 10 }}
          {{- /* Without the bus it must stay in its Service, to say so. */}}
          readinessProbe: {tcpSocket: {port: dashboard}, periodSeconds: 3}
          args: [serve, dashboard, "--dashboard=0.0.0.0:4780", {{ print "--dashboard-url=" $.Values.dashboard.url | quote }}]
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
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
      volumes:
        {{- include "volery.volumes" $part | nindent 8 }}
---
{{ include "volery.budget" $part }}
{{- end }}
---
{{ include "volery.service" (dict "root" . "name" "dashboard" "service" .Values.dashboard.service) }}
