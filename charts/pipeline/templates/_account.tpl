{{/* The job's own ServiceAccount, since cloud identities are bound to its name; otherwise one of the release's. */}}
{{- define "pipeline.givenAccount" -}}
{{- (include "lessjob.settings" (dict "root" . "stage" "controller") | fromJson).serviceAccount | default "" -}}
{{- end -}}

{{- define "pipeline.account" -}}
{{- include "pipeline.givenAccount" . | default .Release.Name -}}
{{- end -}}

{{- define "pipeline.metadata" -}}
name: {{ quote .Release.Name }}
labels:
  {{- include "lessjob.labels" (dict "root" . "stage" "controller") | nindent 2 }}
{{- end -}}
