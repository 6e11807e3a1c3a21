{{/* What would otherwise fail later, in a pod or in the API server. */}}
{{- define "lessjob.check" -}}
{{- include "lessjob.checkNoSecrets" . -}}
{{- $job := include "lessjob.filled" . | fromJson -}}
{{- if not (regexMatch "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$" .Release.Name) -}}
  {{- fail (printf "The release's name, %s, begins its pods' host names. Use only a-z, 0-9 and -." .Release.Name) -}}
{{- end -}}
{{- $namespace := include "lessjob.text" (dig "namespace" .Release.Namespace $job.kubernetes) -}}
{{- if ne $namespace .Release.Namespace -}}
  {{- fail (printf "kubernetes.namespace is %s, but the release is in %s. Add --namespace %s." $namespace .Release.Namespace $namespace) -}}
{{- end -}}
{{- if not (hasPrefix "s3://" (toString $job.store)) -}}
  {{- fail (printf "store: pods can't share the folder %v. Give an s3:// location." $job.store) -}}
{{- end -}}
{{- range $key := list "pool" "targets" "control" "heldout" "sources" "policy" "plans" "training" "earlier" "donors" -}}
  {{- with get $job $key }}{{ include "lessjob.checkRemote" (list $key .) }}{{ end -}}
{{- end -}}
{{- with dig "warmup" "from" "" $job }}{{ include "lessjob.checkRemote" (list "warmup.from" .) }}{{ end -}}
{{- range $key, $name := dict "model.name" (dig "model" "name" "" $job) "tokens.tokenizer" (dig "tokens" "tokenizer" "" $job) -}}
  {{- if not (regexMatch `^(\w[\w.-]*(/[\w.-]+)?)?$` (toString $name)) -}}
    {{- include "lessjob.checkRemote" (list $key $name) -}}
  {{- end -}}
{{- end -}}
{{- with dig "model" "chatTemplate" "" $job -}}
  {{- if not (regexMatch `\{[{%]` .) }}{{ include "lessjob.checkRemote" (list "model.chatTemplate" .) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes a key, and a location or any nesting of them. */}}
{{- define "lessjob.checkRemote" -}}
{{- $key := first . -}}
{{- $value := last . -}}
{{- if or (kindIs "map" $value) (kindIs "slice" $value) -}}
  {{- range $value }}{{ include "lessjob.checkRemote" (list $key .) }}{{ end -}}
{{- else if not (regexMatch "^(s3|hf)://" (toString $value)) -}}
  {{- fail (printf "%s: pods can't read the local path %v. Run `lessjob push JOB --out FILE`, and install with that file." $key $value) -}}
{{- end -}}
{{- end -}}
