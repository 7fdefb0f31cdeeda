"""The HTTP port: the dashboard, the metrics, the health check and the Open Inference Protocol."""
