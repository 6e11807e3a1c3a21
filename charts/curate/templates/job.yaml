{{- $file := include "lessjob.filled" . | fromJson -}}
{{ include "lessjob.job" (dict "root" . "stage" "curate" "units" (float64 $file.shards) "together" true) }}
