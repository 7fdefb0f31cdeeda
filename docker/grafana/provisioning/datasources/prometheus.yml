apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # $__rate_interval comes from this, so it must be Prometheus's scrape interval.
      timeInterval: 15s
