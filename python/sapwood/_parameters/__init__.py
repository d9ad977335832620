"""`Parameters`: a model as one named vector, for optimizers and samplers.

When one is made, `numbering` gives each real number in the model an index, and `choices` reads the
user's patterns into arrays over those indices, with the help of `ties` and `pairing`.
`spreading` and `bounds` do the same for patterns with values, and `vetting` looks for mistakes.

On each call, `gathering` goes from leaves to the vector, and `scattering` goes back. On the way
back, `labels` reads a mapping, `transform` brings an unconstrained vector inside the bounds, and
`formulas` computes ties in the order that `schedule` has found.

`estimates` works out the numbers of a report, and `report` shows them. `parameters` is the public
class.
"""
