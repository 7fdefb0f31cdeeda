"""What a server keeps under names."""
