{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
{{- $dashboard := base $path | trimSuffix ".json" | trimPrefix "shmwarden-" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shmwarden.name" $ }}-dashboard-{{ $dashboard }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace | quote }}
  labels:
    {{- merge (include "shmwarden.labels" $ | fromYaml) $.Values.dashboards.labels | toYaml | nindent 4 }}
  annotations: {{ toJson $.Values.dashboards.annotations }}
data:
  # Grafana's sidecar puts every chart's dashboards in one folder, so the file name must be unique.
  shmwarden-{{ $dashboard }}.json: |
    {{- $.Files.Get $path | trim | nindent 4 }}
{{- end }}
{{- end }}
