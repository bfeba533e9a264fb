{{- /*
Schedulers never begin a log here, since their homes go with their pods and could not tell a lost
volume from a new one. This Job begins it, once, at the install, and leaves a log that exists alone.
It is not a hook, because `--wait` would wait for the schedulers before it ran one.

An upgrade drops the Job, unless it has yet to succeed, as after an install with a wrong tag. Then
it is made again under a new name, since a Job's pods cannot be changed.
*/}}
{{- $values := .Values.services.defaults }}
{{- $part := dict "root" . "name" "bootstrap" "values" $values "credentials" (list "service") }}
{{- $name := include "volery.name" $part }}
{{- $isDue := .Release.IsInstall }}
{{- range (lookup "batch/v1" "Job" .Release.Namespace "").items }}
{{- if and (regexMatch (printf "^%s-[0-9]+$" $name) .metadata.name) (not (dig "status" "succeeded" 0 .)) }}
{{- $isDue = true }}
{{- end }}
{{- end }}
{{- if $isDue }}
apiVersion: batch/v1
kind: Job
{{ include "volery.metadata" (merge (dict "suffix" (printf "-%d" .Release.Revision)) $part) }}
spec:
  backoffLimit: 1000  {{- /* The bus may wait a long time for its volume. */}}
  template:
    metadata:
      labels:
        {{- include "volery.selector" $part | nindent 8 }}
      {{- with $values.pod.annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "volery.podSpec" $part | nindent 6 }}
      restartPolicy: OnFailure
      containers:
        - name: bootstrap
          {{- include "volery.container" $part | nindent 10 }}
          args: [bootstrap, --wait]
          env:
            {{- include "volery.env" $part | nindent 12 }}
          volumeMounts:
            {{- include "volery.mounts" . | nindent 12 }}
      volumes:
        {{- include "volery.volumes" $part | nindent 8 }}
{{- end }}
