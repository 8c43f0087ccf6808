# Copy to /etc/grafana/provisioning/dashboards/.
apiVersion: 1
providers:
  - name: shmwarden
    folder: shmwarden
    type: file
    options:
      # A folder with fleet.json and node.json in it.
      path: /usr/share/shmwarden/dashboards
