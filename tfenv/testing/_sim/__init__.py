"""The simulator: real threads that pass one baton, on virtual time.

`core` decides who runs and when time moves. `stand_ins` replaces the standard library's primitives
with calls to it, `search` chooses schedules, and `report` words the failures. `hosts` adds machines
and the links between them. `simulation`, `schedules` and `exploration` put these together.
`failures` and `exploration` stay in this folder, where pickles look for them.
"""
