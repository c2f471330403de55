apiVersion: 1
providers:
  - name: trainwarden
    folder: trainwarden
    type: file
    options:
      path: /etc/grafana/dashboards
