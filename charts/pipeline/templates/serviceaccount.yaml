{{- if not (include "pipeline.givenAccount" .) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "pipeline.metadata" . | nindent 2 }}
automountServiceAccountToken: false
{{- end }}
