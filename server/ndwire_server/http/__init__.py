"""The HTTP port: the dashboard, the metrics and the health check."""
