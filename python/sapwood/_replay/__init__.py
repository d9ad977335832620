"""Finds out what each attribute is by running the constructor again, and computes derived ones.

A *replay* is one such run, on a scratch instance. No rebuild makes one.

    sandbox      keeps a replay from leaving a mark
    running      makes one, and copies and moves its arguments
    comparing    says where two values differ

    plain        recognises a constructor that only stores
    arguments    finds where an instance stores each argument
    moves        moves each argument, and sees what changes
    caches       tells a cache from state, among attributes that were filled later
    study        draws the conclusions, as a `recipe`, or as one of the `refusals`
    recipes      keeps a recipe for each of the `signatures`, and tells the rules

    proof        holds each instance against a replay, and finds any `staleness`
    keeping      lets an instance keep what its class derives: a stored one, or an `optional` one
    samples      spares the instances that a search builds
    deriving     answers the read of a derived attribute, through `evaluating` and a `replayer`
    batches      does so for each sample of a chain or a stack
    tracing      does so under a transform, through `host` if the constructor takes no tracers
    shortcuts    is the quick way to prove or to fill an instance of plain numbers
    settings     follows a setting that `update` changes
"""
