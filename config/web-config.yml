# An example for `shmwarden serve --web.config.file`. docs/tls.md describes every key.
# Paths are relative to this file's folder. The agent reloads this file, and the files named in it, when they change.
tls_server_config:
  cert_file: shmwarden.crt
  key_file: shmwarden.key

  # Require a client certificate that this authority signed for one of these names.
  # client_auth_type: RequireAndVerifyClientCert
  # client_ca_file: clients-ca.crt
  # client_allowed_sans: [prometheus.example.org]

# Require a password. Make the hash with: htpasswd -nBC 10 "" | tr -d :
# basic_auth_users:
#   prometheus: HASH
