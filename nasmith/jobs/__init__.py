"""A job's defaults, search strategy, final training plan and comparison."""
