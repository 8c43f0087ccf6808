{{- if .Values.prometheusRule.enabled }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "files/rules/*.yml" }}
{{- $rules := $.Files.Get $path }}
{{- with $.Values.prometheusRule.runbookUrl }}
{{- $rules = replace "file:///usr/share/doc/shmwarden/runbooks.md" . $rules }}
{{- end }}
{{- $groups = concat $groups (fromYaml $rules).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "shmwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "shmwarden.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
