{{/*
What is generated is read back at each upgrade. It also outlives `helm uninstall`, as the bus's
volume does. Each has a Secret of its own, since a Kubernetes node may read all of one that it mounts.
*/}}
{{- $existing := .Values.existingSecrets }}
{{- $users := dict "service" "volery-services" "admin" .Values.admin }}
{{- if .Values.agent.sharedCredential }}
{{- $_ := set $users "agent" "volery-agents" }}
{{- end }}

{{- $stored := dict }}
{{- range list "service" "agent" "admin" "tls" "authority" "secrets-key" }}
{{- $secret := lookup "v1" "Secret" $.Release.Namespace (include "volery.secret" (dict "root" $ "name" .)) }}
{{- $files := dict "names" (dig "metadata" "annotations" "volery/names" "" $secret) }}
{{- range $file, $content := $secret.data }}
{{- $_ := set $files $file (b64dec $content) }}
{{- end }}
{{- $_ := set $stored . $files }}
{{- end }}

{{- if or .Values.nats.existingUrl $existing.service $existing.agent $existing.admin }}
{{- range keys $users | concat (empty .Values.nats.existingUrl | ternary (list "tls") list) | sortAlpha }}
{{- if not (get $existing .) }}
{{- fail (printf "existingSecrets.%s: set it, since nothing that is generated would match an existing server or credential" .) }}
{{- end }}
{{- end }}
{{- else }}

{{- $ca := get $stored.tls "ca.crt" }}
{{- if not $existing.tls }}
{{- $authority := "" }}
{{- if hasKey $stored.authority "ca.key" }}
{{- $authority = buildCustomCert (get $stored.authority "ca.crt" | b64enc) (get $stored.authority "ca.key" | b64enc) }}
{{- else }}
{{- $authority = genCA "Volery authority" 3650 }}
{{- end }}
{{- include "volery.generated" (dict "root" . "name" "authority" "files" (dict "ca.crt" $authority.Cert "ca.key" $authority.Key)) }}

{{- $service := printf "%s.%s.svc" (include "volery.name" (dict "root" . "name" "nats")) .Release.Namespace }}
{{- $names := concat (list "localhost" $service) (include "volery.servers" . | fromYamlArray) }}
{{- $addresses := list "127.0.0.1" "::1" }}
{{- range .Values.nats.service.hosts }}
{{- if regexMatch "^[0-9.]+$|:" . }}
{{- $addresses = append $addresses . }}
{{- else }}
{{- $names = append $names . }}
{{- end }}
{{- end }}
{{- $covered := concat $names $addresses | join " " }}
{{- $files := omit $stored.tls "names" }}
{{- if or (ne $ca $authority.Cert) (ne $stored.tls.names $covered) }}
{{- $certificate := genSignedCert "Volery bus" $addresses $names 3650 $authority }}
{{- $files = dict "tls.crt" $certificate.Cert "tls.key" $certificate.Key "ca.crt" $authority.Cert }}
{{- end }}
{{- include "volery.generated" (dict "root" . "name" "tls" "files" $files "annotations" (dict "volery/names" $covered)) }}
{{- $ca = $authority.Cert }}
{{- else if not $ca }}
{{- fail (printf "existingSecrets.tls: no Secret %s with a ca.crt was found, and generated credentials need that" $existing.tls) }}
{{- end }}

{{- $secretsKey := get (get $stored "secrets-key") "secrets.key" | default (randAlphaNum 48) }}
{{- include "volery.generated" (dict "root" . "name" "secrets-key" "files" (dict "secrets.key" $secretsKey)) }}

{{- range $name, $user := $users }}
{{- $file := include "volery.credentialFile" $name }}
{{- $password := (get (get $stored $name) $file | default "{}" | fromJson).password | default (randAlphaNum 40) }}
{{- $url := include (eq $name "admin" | ternary "volery.publicUrl" "volery.url") $ }}
{{- $credential := dict "url" $url "user" $user "password" $password "ca" $ca }}
{{- if eq $name "service" }}
{{- $_ := set $credential "admin" $.Values.admin }}
{{- $_ := set $credential "secrets_key" $secretsKey }}
{{- end }}
{{- include "volery.generated" (dict "root" $ "name" $name "files" (dict $file (toJson $credential))) }}
{{- end }}
{{- end }}

{{- define "volery.generated" }}
---
apiVersion: v1
kind: Secret
{{ include "volery.metadata" (merge (dict "annotations" (dict "helm.sh/resource-policy" "keep")) .) }}
data:
  {{- range $file, $content := .files }}
  {{ $file }}: {{ b64enc $content }}
  {{- end }}
{{- end }}
