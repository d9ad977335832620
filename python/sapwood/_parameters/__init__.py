"""`Parameters`: a model as one named vector, for optimizers and samplers.

`numbering` gives each real number in the model an index, and `ties` says which number each one
copies. `vectors` moves the numbers between leaves and the vector. `parameters` is the public class.
"""
