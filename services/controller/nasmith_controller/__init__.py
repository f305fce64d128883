"""Leases trials from the master, profiles each network and dispatches it to an idle worker."""
