{{/*
Fails if the job file holds a secret, before Helm stores it. The rules are those of lessjob/job/secrets.py.
A message names the key, and never its value.
*/}}
{{- define "lessjob.checkNoSecrets" -}}
{{- $rules := .Values.lessjob.secretRules -}}
{{- $state := dict "rules" $rules "envNames" dict "keyEnvNames" dict -}}
{{- include "lessjob.checkValue" (list $state (list "" "") (omit .Values "lessjob")) -}}
{{- range $name, $_ := $state.keyEnvNames -}}
  {{- if hasKey $state.envNames $name -}}
    {{- fail (printf "kubernetes.env: %s is named by a keyEnv, so it holds a key. %s." $name $rules.advice) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes the state, a path and a value of any kind. The path starts with two empty keys. */}}
{{- define "lessjob.checkValue" -}}
{{- $state := index . 0 -}}
{{- $path := index . 1 -}}
{{- $value := index . 2 -}}
{{- if kindIs "map" $value -}}
  {{- range $key, $item := $value -}}
    {{- include "lessjob.checkText" (list $state $path $key) -}}
    {{- include "lessjob.checkValue" (list $state (append $path $key) $item) -}}
  {{- end -}}
{{- else if kindIs "slice" $value -}}
  {{- range $value }}{{ include "lessjob.checkValue" (list $state $path .) }}{{ end -}}
{{- else if not (kindIs "invalid" $value) -}}
  {{- include "lessjob.checkText" (list $state $path (toString $value)) -}}
{{- end -}}
{{- end -}}

{{/* Takes the state, a path, and a scalar or a mapping's key. */}}
{{- define "lessjob.checkText" -}}
{{- $state := index . 0 -}}
{{- $path := index . 1 -}}
{{- $text := index . 2 -}}
{{- $rules := $state.rules -}}
{{- $key := last $path -}}
{{- $section := compact $path | first | default "" -}}
{{- $problem := "" -}}
{{- if and (eq $section "kubernetes") (eq (initial $path | last) "env") -}}
  {{- $_ := set $state.envNames $key true -}}
  {{- if and (regexMatch $rules.variableName $key) (not (regexMatch $rules.harmlessValue $text)) -}}
    {{- $problem = "holds a secret, judging by its name" -}}
  {{- end -}}
{{- else if and (has $section (list "models" "benchmark")) (eq $key "keyEnv") -}}
  {{- $_ := set $state.keyEnvNames $text true -}}
  {{- with $rules.keyEnv -}}
    {{- if or (not (regexMatch .identifier $text)) (not (regexMatch .conventionalName $text)) (regexMatch .randomText $text) -}}
      {{- $problem = .problem -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if and (regexMatch $rules.urlKey $key) (regexMatch $rules.schemelessCredentials $text) -}}
  {{- $problem = "holds a URL with credentials" -}}
{{- end -}}
{{- range $description, $pattern := $rules.values -}}
  {{- if regexMatch $pattern $text }}{{ $problem = printf "holds %s" $description }}{{ end -}}
{{- end -}}
{{- with $problem -}}
  {{- fail (printf "%s %s. %s." (compact $path | join "." | default "A key") . $rules.advice) -}}
{{- end -}}
{{- end -}}
