"""Finds out what each attribute is by running the constructor again, and computes derived ones.

A *replay* is one such run, on a scratch instance. No rebuild makes one.

    sandbox      keeps a replay from leaving a mark
    running      makes one replay, and copies and moves its arguments
    comparing    says where two values differ
    arguments    finds where an instance stores each argument
    study        moves each argument, and sorts the attributes by what follows
    caches       tells a cache from state, among attributes that were filled later
    recipes      keeps what was found, for each kind of instance
    proof        holds each instance against a replay
    deriving     computes derived attributes, also for a batch
    tracing      does so under a transform, through `host` if the constructor takes no tracers
"""
