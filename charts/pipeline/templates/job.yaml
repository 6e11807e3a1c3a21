{{- $command := .Values.lessjob.command -}}
{{- $args := list $command "/etc/lessjob/job.json" "--on=kubernetes" -}}
{{- if eq $command "run" }}{{ $args = append $args (printf "--until=%s" .Values.lessjob.until) }}{{ end -}}
{{ include "lessjob.job" (dict "root" . "stage" "controller" "args" $args "account" (include "pipeline.account" .)) }}
