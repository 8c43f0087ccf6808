# Copy to /etc/grafana/provisioning/dashboards/.
apiVersion: 1
providers:
  - name: shmwarden
    folder: shmwarden
    type: file
    options:
      # The folder that holds fleet.json and node.json.
      path: /usr/share/shmwarden/dashboards
