"""`save` and `load`: a whole model in a file that people can read and edit.

A file has two halves. One holds plain values, shaped like the model. The other holds each value's
*form*, which says what type it had. `docs/stored-data.md` specifies both.

`saving` has `writer` turn a model into such a document, and `text` or `archive` write it.

`loading` reads one back, or takes a typed mapping, which is the first half alone. `entries` opens
either as one kind of tree, and `renaming` moves its branches. Then `building` makes new objects of
it, which `matching` holds against today's classes; or `filling` and `leaf_filling` pour it into a
copy of `like`.

Both directions share `numbers`, `settings` (enums, dtypes and the like), `names` (classes and
functions), `parts` (what a class expects of an instance) and `limits`.
"""
