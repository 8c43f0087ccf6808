# An example for `shmwarden serve --web.config.file`. docs/tls.md describes every key.
# Paths start at this file's folder. Changes to it and to the files that it names apply within seconds.
tls_server_config:
  cert_file: shmwarden.crt
  key_file: shmwarden.key

  # Admit only clients with a certificate from this authority, and of those only these names.
  # client_auth_type: RequireAndVerifyClientCert
  # client_ca_file: clients-ca.crt
  # client_allowed_sans: [prometheus.example.org]

# Ask for a password. Make the hash with: htpasswd -nBC 10 "" | tr -d :
# basic_auth_users:
#   prometheus: HASH
