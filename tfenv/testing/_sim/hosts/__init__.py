"""Several machines in one simulation, and the faults between them.

A socket that a host binds or connects stays a real descriptor, but becomes one end of a socket
pair. The simulator keeps the other end, and carries what arrives there over a `Link`, which is
where every fault of the network lies. No real port is used, and no timer of the kernel's.

`machines` and `links` are the model, `ends`, `streams` and `datagrams` the sockets on it, and
`calls` and `names` the stand-ins that lead there. `killing` and `storage` end a host's threads and
keep its files. `network` and `cluster` have the public classes.
"""
