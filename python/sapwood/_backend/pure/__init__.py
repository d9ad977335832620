"""The twin: the Python backend, which runs where the native core could not be built.

Each module does the job of the file of the same name in `csrc/`, with the same names inside.
`module` is what the rest of sapwood sees. Where the core repeats a rule in C++, the twin simply
calls the rule. Its hot paths are written for speed, and so avoid calls where they can.
"""
