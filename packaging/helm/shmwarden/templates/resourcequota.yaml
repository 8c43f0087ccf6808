{{- /* `helm upgrade --reuse-values` may leave priorityClassQuota unset, which counts as true. */}}
{{- if and (ne (toString .Values.priorityClassQuota) "false") (hasPrefix "system-" (.Values.priorityClassName | default "")) }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "shmwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shmwarden.labels" . | nindent 4 }}
spec:
  # The quota also counts other pods of this class in the namespace, so the number is one that no cluster reaches.
  hard:
    pods: 1G
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
