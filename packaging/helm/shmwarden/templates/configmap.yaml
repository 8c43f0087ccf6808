apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "shmwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shmwarden.labels" . | nindent 4 }}
data:
  config.toml: |
    {{- include "shmwarden.config" . | nindent 4 }}
