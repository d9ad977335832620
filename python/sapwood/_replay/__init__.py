"""Finds out what each attribute is by running the constructor again, and computes derived ones.

A *replay* is one such run, on a scratch instance. No rebuild makes one. Each module uses only those
above it:

    sandbox      keeps a replay from leaving a mark
    running      makes one, and copies and moves its arguments
    comparing    says where two values differ
    arguments    finds where an instance stores each argument
    caches       tells a cache from state, among attributes that were filled later
    study        moves each argument, sees what changes, and gives a `Recipe`
    host         calls NumPy code from inside a transform
    evaluating   follows a recipe for numbers, tracers or a batch
    recipes      keeps a recipe for each kind of instance, and tells the rules
    proof        holds each instance against a replay, and answers the read of a derived attribute
"""
