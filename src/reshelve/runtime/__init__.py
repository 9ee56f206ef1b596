"""Run-time services for stages and connectors."""
