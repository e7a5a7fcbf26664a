"""Requests with seeded damage to the header, the pickle or the values."""

import pickle


def mutated(generator):
    value = generator.choice([3, 2**70, -1.5, "text", None, [1, (2, 3)], {"a": {1, 2}}, b"\0"])
    source = generator.choice(["set_whole_life_state", "set_priority", "checkpoint", "restored", value])
    fields = dict.fromkeys(["whole_life_state", "priority", "step", "at"], value)
    body = bytearray(pickle.dumps({"source": source, **fields}, generator.randrange(6)))
    for _ in range(generator.randrange(4)):
        at = generator.randrange(len(body) + 1)
        body[at : at + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
    honest = b"%8d" % (len(body) + 8)
    return (
        generator.choice([honest] * 6 + [b"%8d" % generator.randrange(200), generator.randbytes(8), b""])
        + body
    )
