"""Runs jobs: their state machine, clock, leases and agents."""
