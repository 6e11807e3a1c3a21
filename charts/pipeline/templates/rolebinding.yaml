apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "pipeline.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote .Release.Name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "pipeline.account" . | quote }}
    namespace: {{ quote .Release.Namespace }}
