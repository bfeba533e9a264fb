{{- $backup := .Values.backup }}
{{- if $backup.enabled }}
{{- $holder := dict "root" . "name" "backups" "values" (deepCopy $backup) "credentials" (list "service") }}
{{- include "volery.useBucket" $holder }}
{{- $claim := $backup.storage.existingClaim | default (include "volery.name" $holder) }}
{{- $_ := set $holder "claim" $claim }}
{{- if not $backup.storage.existingClaim }}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
apiVersion: v1
kind: PersistentVolumeClaim
{{ include "volery.metadata" (merge (dict "annotations" $kept) $holder) }}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: {{ quote $backup.storage.size }}}}
  {{- with $backup.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
---
# This idle pod is where backups are listed, copied and restored. Many storage classes also bind a
# claim only for a pod, and `--wait` would otherwise wait until the first backup.
apiVersion: apps/v1
kind: Deployment
{{ include "volery.metadata" $holder }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  {{- include "volery.pods" $holder | nindent 2 }}
      {{- include "volery.with-backups" (merge (dict "script" "trap exit TERM; sleep infinity & wait") $holder) | nindent 6 }}
---
{{- $beside := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "volery.selector" $holder | fromYaml)) }}
{{- $values := deepCopy $backup }}
{{- $_ := set $values.pod "affinity" (dict "podAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (list $beside))) }}
{{- $part := dict "root" . "name" "backup" "values" $values "credentials" (list "service") "claim" $claim }}
{{- include "volery.useBucket" $part }}
{{- $_ := set $part "script" (include "volery.back-up" $part) }}
apiVersion: batch/v1
kind: CronJob
{{ include "volery.metadata" $part }}
spec:
  schedule: {{ quote $backup.schedule }}
  timeZone: {{ quote $backup.timeZone }}
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: {{ int $backup.timeoutSeconds }}
      template:
        {{- include "volery.podMetadata" $part | nindent 8 }}
        spec:
          {{- include "volery.podSpec" $part | nindent 10 }}
          restartPolicy: Never
          {{- include "volery.with-backups" $part | nindent 10 }}
{{- end }}

{{/* An old backup is deleted only once a new one is whole. Other files on the volume are left alone. */}}
{{- define "volery.back-up" -}}
{{- $prefix := printf "/backups/%s.%s" .root.Release.Namespace (include "volery.prefix" .root) -}}
mkdir -p {{ $prefix }}
cd {{ $prefix }}
exec 9>.lock
flock 9
rm -f 2*.partial
volery backup {{ if .values.jobsOnly }}--jobs-only {{ end }}`date -u +%Y-%m-%dT%H%M%SZ`.backup
ls -r 2*Z.backup | tail -n +{{ add1 .values.keep }} | xargs rm -f
{{- end }}

{{- define "volery.with-backups" -}}
containers:
  - name: backup
    {{- include "volery.container" . | nindent 4 }}
    command: [sh, -ec, {{ quote .script }}]
    env:
      {{- include "volery.env" . | nindent 6 }}
    volumeMounts:
      {{- include "volery.mounts" . | nindent 6 }}
      - {name: backups, mountPath: /backups}
volumes:
  {{- include "volery.volumes" . | nindent 2 }}
  - {name: backups, persistentVolumeClaim: {claimName: {{ quote .claim }}}}
{{- end }}
