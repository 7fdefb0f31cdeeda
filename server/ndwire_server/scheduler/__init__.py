"""Decides where and when all work runs, and shares the backends among tenants."""
