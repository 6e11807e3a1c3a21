{{ include "lessjob.job" (dict "root" . "stage" "score") }}
