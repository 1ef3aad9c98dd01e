"""Solves the extended forms of ATR++ from token names alone. It shares no code with the sampler."""

import dataclasses


@dataclasses.dataclass
class Reading:
    edges: dict  # From a key to the list of keys that it names, in which "ROOT" is none.
    type: dict
    events: list  # ("CALL", key) and ("RET", key), in their order.
    questions: dict  # By the position of the answer: the kind, and the (route, key) of each part.

    def path(self, route, key):
        path = [key]
        for edge in route:
            path.append("ROOT" if path[-1] == "ROOT" else self.edges[path[-1]][edge])
        return path

    def answer(self, kind, parts):
        ends = [self.path(route, key)[-1] for route, key in parts]
        types = ["NULL" if end == "ROOT" else f"T:{self.type[end]}" for end in ends]
        if kind == "EQUAL":
            return "SAME" if types[0] == types[1] else "DIFFERENT"
        return "&".join(types)

    @property
    def answers(self):
        return {at: self.answer(*question) for at, question in self.questions.items()}

    @property
    def has_cycle(self):
        left = dict(self.edges)
        while ends := [key for key in left if not set(left[key]) & left.keys()]:
            left = {key: named for key, named in left.items() if key not in ends}
        return bool(left)

    @property
    def is_a_call_stack(self):
        stack = ["ROOT"]
        for event, key in self.events:
            if event == "CALL" and self.edges[key][0] == stack[-1]:
                stack.append(key)
            elif event == "CALL" or stack.pop() != key:
                return False
        return True


def read(tokens):
    reading, end = Reading({}, {}, [], {}), tokens.index("EOS")
    for token in tokens[:end]:
        kind, value = token.split(":")
        if kind in ("ID", "CALL"):
            assert value not in reading.edges, "two records have one key"
            key, reading.edges[value] = value, []
        elif kind == "RET":
            assert value in reading.edges and value not in reading.type, "it returns out of turn"
            key = value
        elif kind == "T":
            reading.type[key] = value
        else:
            assert (kind.removeprefix("PAR").removeprefix("IN") or "1") == str(
                len(reading.edges[key]) + 1
            )
            reading.edges[key].append(value)
        if kind in ("CALL", "RET"):
            reading.events.append((kind, value))
    assert reading.type.keys() == reading.edges.keys()
    for named in reading.edges.values():
        real = [key for key in named if key != "ROOT"]
        assert set(real) <= reading.type.keys() and len(set(real)) == len(real)
    assert not reading.has_cycle

    parts = []
    for position, token in enumerate(tokens[end + 1 :], end + 1):
        kind, _, value = token.partition(":")
        if kind == "HOP":
            route = [0] * int(value)
        elif kind == "VIA":
            route = [int(edge) - 1 for edge in value.split("-")]
        elif kind == "ID":
            parts.append((route, value))
            reading.questions[position] = ("one", parts[-1:])
        else:
            assert kind in ("BOTH", "EQUAL")
            reading.questions[position] = (kind, parts[-2:])
    return reading
