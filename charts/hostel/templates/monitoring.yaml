{{- range $shard := prepend (toStrings .Values.shards) "" }}
---
apiVersion: v1
kind: Service
metadata: {{- include "hostel.metadata" (list $ (include "hostel.operator" $shard)) | nindent 2 }}
    app.kubernetes.io/component: metrics
    {{- with $shard }}
    hostel.dev/shard: {{ quote . }}
    {{- end }}
spec:
  clusterIP: None
  selector: {{- include "hostel.selector" $shard | nindent 4 }}
  ports:
    - {name: metrics, port: 9000, targetPort: metrics}
{{- end }}
{{- if .Values.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "hostel.metadata" (list $ "hostel-operator") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: metrics}
  endpoints:
    - {port: metrics, honorLabels: true}
{{- end }}
{{- if .Values.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "hostel.metadata" (list $ "hostel-operator") | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hostel.metadata" (list $ "hostel-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  hostel.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
