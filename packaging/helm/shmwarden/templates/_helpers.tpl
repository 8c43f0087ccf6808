{{- define "shmwarden.name" -}}
{{- $name := ternary .Release.Name (printf "%s-shmwarden" .Release.Name) (contains "shmwarden" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "shmwarden.selector" -}}
app.kubernetes.io/name: shmwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "shmwarden.labels" -}}
{{ include "shmwarden.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Helm reads every number as a float, and the agent refuses 20.0 for an integer setting. */}}
{{- define "shmwarden.config" -}}
{{- regexReplaceAll "(?m)( = -?[0-9]+)\\.0$" (toToml .Values.config) "${1}" -}}
{{- end -}}

{{/* A readiness or liveness probe. Argument: (list . PATH).
With webConfigSecret set it only opens a TCP connection, because the kubelet has no credentials. */}}
{{- define "shmwarden.probe" -}}
{{- if (first .).Values.webConfigSecret -}}
tcpSocket: {port: metrics}
{{- else -}}
httpGet: {port: metrics, path: {{ last . }}}
{{- end }}
timeoutSeconds: 10
{{- end -}}

{{/* Argument: a path on the node, or "" for a folder inside the pod. */}}
{{- define "shmwarden.folder" -}}
{{- if . -}}
hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end -}}
