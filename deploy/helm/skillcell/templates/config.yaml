apiVersion: v1
kind: ConfigMap
metadata: {{- include "skillcell.metadata" . | nindent 2 }}
data:
  skillcell.toml: |
    version = 1
    engine = "kubernetes"
    listen = "0.0.0.0:8443"
    monitor = "0.0.0.0:9464"
    drain_seconds = {{ toJson .Values.drainSeconds }}
    default_profile = {{ toJson .Values.defaultProfile }}
    tls = {certificate = "/secrets/tls/tls.crt", key = "/secrets/tls/tls.key"}
    tokens = {file = "/secrets/tokens/tokens.json"}
    audit = {stdout = true}
    limits = {{ include "skillcell.toml" .Values.limits }}
    oidc = {{ include "skillcell.toml" .Values.oidc }}

    [profiles]
    {{- range $name, $profile := .Values.profiles }}
    {{ toJson $name }} = {{ include "skillcell.toml" (mergeOverwrite (dict "image" $.Values.cells.image) $profile) }}
    {{- end }}
