"""`save` and `load`: a whole model in a file that people can read and edit.

A file has two halves. One holds plain values, shaped like the model. The other holds each value's
*form*, which says what type it had. `docs/stored-data.md` specifies both.

    saving        `save`: makes such a document of a model
    loading       `load`: with `like=`, puts the source's values into a copy of the model
    source        a document or a typed mapping as named values, and `rename=`
    building      new objects from those values, as their forms say
    numbers       the types of numbers and arrays, and their exact JSON
    definitions   classes, functions and settings such as enums, by name
    disk          JSON and TOML text, `.npz` archives, and replacing a file in one step
"""
