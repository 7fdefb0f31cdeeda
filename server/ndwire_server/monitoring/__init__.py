"""What an operator watches: metrics, the dashboard, and the HTTP port that serves them."""
