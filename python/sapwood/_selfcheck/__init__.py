"""`python -m sapwood`: a short real job, for a machine whose set-up is in doubt.

`trials` uses the public API as a user would, and `cli` reports the outcome.
"""
