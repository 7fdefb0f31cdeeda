"""The devices that run plans, behind one interface."""
