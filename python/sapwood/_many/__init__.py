"""`map_parts` and `sum_parts`: a loop over many parts, traced once for each kind of part.

`kinds` sorts the parts, `tracing` runs the user's function for one kind, `host_columns` lets Python
and NumPy numbers take part in that, and `results` puts the answers together. `loops` joins them.
"""
