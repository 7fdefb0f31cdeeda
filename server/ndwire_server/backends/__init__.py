"""The places where a plan can run, behind one interface."""
