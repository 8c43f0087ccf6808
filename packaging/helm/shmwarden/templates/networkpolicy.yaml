{{- /* `helm upgrade --reuse-values` may leave networkPolicy unset. */}}
{{- $policy := .Values.networkPolicy | default dict }}
{{- if dig "enabled" true $policy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shmwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shmwarden.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shmwarden.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  # The kubelet's probes need no rule: Kubernetes always allows connections from a pod's own node.
  ingress:
    - ports:
        - {protocol: TCP, port: {{ .Values.port }}}
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ $policy.scraperNamespace | default .Release.Namespace | quote }}
        {{- with $policy.extraFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
