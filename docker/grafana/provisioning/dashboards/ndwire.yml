apiVersion: 1

providers:
  - name: ndwire
    type: file
    options:
      path: /etc/grafana/dashboards
