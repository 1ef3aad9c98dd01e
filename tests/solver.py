"""Solves ATR++ from token names alone. It shares no code with the sampler."""

import dataclasses
import functools


@dataclasses.dataclass
class Reading:
    parent: dict  # From key to key, or to "ROOT", in the document's order.
    type: dict
    queries: list  # Of (position, hops, key).

    def path(self, hops, key):
        path = [key]
        while len(path) <= hops and path[-1] != "ROOT":
            path.append(self.parent[path[-1]])
        return path

    def answer(self, hops, key):
        last = self.path(hops, key)[-1]
        return "NULL" if last == "ROOT" else f"T:{self.type[last]}"

    @property
    def answers(self):
        return {position: self.answer(hops, key) for position, hops, key in self.queries}

    @property
    def is_tree(self):
        one_root = list(self.parent.values()).count("ROOT") == 1
        return one_root and all(self.path(len(self.parent), key)[-1] == "ROOT" for key in self.type)

    def children(self, key):
        return [child for child, parent in self.parent.items() if parent == key]

    def is_only_child(self, key):
        return (
            key != "ROOT"
            and self.parent[key] != "ROOT"
            and self.children(self.parent[key]) == [key]
        )


def read(tokens):
    reading, end = Reading({}, {}, []), tokens.index("EOS")
    for position, token in enumerate(tokens):
        for field in token.split("+"):
            kind, _, value = field.partition(":")
            if kind == "HOP":
                hops = int(value)
            elif kind == "ID" and position > end:
                reading.queries.append((position, hops, value))
            elif kind == "ID":
                assert value not in reading.parent, "two records have one key"
                key = value
            elif kind == "PAR":
                reading.parent[key] = value
            elif kind == "T":
                assert position < end, "an answer is among the inputs"
                reading.type[key] = value
            else:
                assert kind in ("EOS", "X", "MEM")
    assert set(reading.parent.values()) <= {"ROOT", *reading.type}, "a pointer dangles"
    return reading


def rows(task, examples):
    """Each example as token names, with its targets by position."""
    name_of = functools.cache(task.token_name)  # ATR++ spells a name anew in each call.
    for tokens, length, positions, targets in zip(*examples[:4], strict=True):
        names = list(map(name_of, tokens[:length].tolist()))
        answers = map(name_of, targets.tolist())
        yield names, dict(zip(positions.tolist(), answers, strict=True))


def readings(task, examples):
    return [read(tokens) for tokens, _ in rows(task, examples)]
