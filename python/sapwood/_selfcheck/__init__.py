"""A short real job, for a machine whose set-up is in doubt."""
