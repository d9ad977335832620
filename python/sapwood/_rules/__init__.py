"""The rules: what is traced, what is static, what is dropped, and why.

Everything here is plain Python and imports no backend. Both backends follow these rules, and the
native core repeats the commonest cases in C++ for speed.

To learn why an attribute is static, read two modules. `roles` says what its class declares about
it, and `split` combines that with the value. The other modules answer one question each:

    leaves            Is this a number or an array, and does it have a unit or a mask?
    contents          What is inside this value, and should JAX trace any of it?
    introspection     What does this instance store, and whose class is it?
    constructors      What does the constructor take, and what is meant to be a float?
    classes           Is this class registered, could it be, and what have replays of it shown?
    adapters          Does a fitting library speak for this class?
    static_keys       Are two static values the same, and may a value be static at all?
    dict_order        In which order are the keys of a dict that an instance holds?
    limits            Does this tree contain itself, or is it too deep or too large?
    diagnosis         What would JAX refuse in this value, or lose of it?
"""
