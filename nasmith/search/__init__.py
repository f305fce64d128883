"""The ask and tell loop, successive halving and rewards."""
