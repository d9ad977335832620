"""The rules: what is traced, what is static, what is dropped, and why.

Everything here is plain Python and imports no backend. Both backends follow these rules, and the
native core repeats the commonest cases in C++ for speed.

To learn why an attribute is static, read two modules. `roles` says what its class declares about
it, and `split` combines that with the value. The other modules answer one question each:

    leaves            Is this a number, an array or an atom?
    contents          What is inside this value?
    scanning          Does this value hold anything that JAX should trace?
    classes           Is this class registered, and could it be?
    static_keys       Are two static values the same, and may a value be static at all?
    closures          Does a static function lead back to the model?
    constructors      What does the constructor take, and what is meant to be a float?
    findings          What have replays of it shown?
    dict_order        In which order are the keys of a dict that an instance holds?
    losses            Would a transform lose a unit, or the identity of a key?
    meanings          Does this array have a unit or a mask?
    libraries         Does this class belong to a general library?
    cycles            Does this tree contain itself?
"""
