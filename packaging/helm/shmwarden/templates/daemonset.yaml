apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "shmwarden.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "shmwarden.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shmwarden.selector" . | nindent 6 }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  template:
    metadata:
      labels:
        {{- merge (include "shmwarden.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "shmwarden.config" . | sha256sum }}
        {{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
        container.apparmor.security.beta.kubernetes.io/shmwarden: unconfined
        {{- end }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # The agent must see every process. It also reaches mounts, cgroups and pod names through /proc.
      hostPID: true
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: shmwarden
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --web.listen-address=:{{ .Values.port }}
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/shmwarden-web/web.yml
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
          readinessProbe:
            {{- include "shmwarden.probe" (list . "/-/ready") | nindent 12 }}
          livenessProbe:
            {{- include "shmwarden.probe" (list . "/-/healthy") | nindent 12 }}
            periodSeconds: 30
            failureThreshold: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            # Kubernetes grants added capabilities only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            # The default AppArmor and SELinux profiles forbid reading other processes.
            {{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add:
                - SYS_PTRACE # read other processes' mappings; reach mounts through /proc/PID/root
                - DAC_READ_SEARCH # list descriptors and private folders
                - LEASE # ask the kernel whether any process has a file open
                {{- if .Values.sysAdmin }}
                - SYS_ADMIN # enter IPC namespaces; includes CHECKPOINT_RESTORE, BPF and PERFMON
                - IPC_OWNER # check another user's System V segment before a removal
                {{- else }}
                - CHECKPOINT_RESTORE # read the size of a mapped, unlinked segment
                {{- if .Values.bpf }}
                - BPF # load the BPF probe
                - PERFMON # let the BPF probe read kernel structures
                {{- end }}
                {{- end }}
                {{- if eq (dig "gc" "mode" "" .Values.config) "enforce" }}
                - FOWNER # remove another user's file from a sticky /dev/shm
                - DAC_OVERRIDE # remove from a folder that only its owner may write to
                {{- end }}
                {{- if eq (dig "relief" "mode" "" .Values.config) "enforce" }}
                {{- if not .Values.sysAdmin }}
                - SYS_ADMIN # change the size of a pod's default /dev/shm
                {{- end }}
                - SYS_RESOURCE # raise another user's soft limit on open files
                {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/shmwarden, readOnly: true}
            - {name: state, mountPath: /var/lib/shmwarden}
            - {name: socket, mountPath: /run/shmwarden}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/shmwarden-web, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "shmwarden.name" . }}}
        - name: state
          {{ include "shmwarden.folder" .Values.hostPaths.state }}
        - name: socket
          {{ include "shmwarden.folder" .Values.hostPaths.socket }}
        {{- with .Values.webConfigSecret }}
        - name: web
          secret: {secretName: {{ quote . }}}
        {{- end }}
