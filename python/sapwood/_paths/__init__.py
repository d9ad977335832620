"""Reaches any place in a pytree by a path such as `lens.centre[0]`.

A `Cursor` stands at one place in a tree. `patterns` finds the cursors that a path or pattern means,
and `access` has the public functions. `changes` rebuilds a tree with new values, and `sharing`
finds the parts that stand at several paths. The layers above use cursors for all their slow walks.
"""
