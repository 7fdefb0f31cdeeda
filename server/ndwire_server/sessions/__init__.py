"""Who holds which tensor, and for how long."""
