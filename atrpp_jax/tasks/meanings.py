"""The shipped tasks' splits, corruptions and subsets in plain words, for reports and figures.

A user's task may mean something else by the same name.
"""

SPLITS = {
    "heldout_bindings": "pairs of types that never met in training",
    "heldout_structures": "shapes of tree that training never showed",
    "heldout_keys": "keys that training never showed",
    "length": "longer examples than in training",
    "shifted": "inputs at other frequencies",
    "sparse": "many more tokens to ignore",
    "dense": "few tokens to ignore",
    "gap_x4": "4 times the longest gap of training",
    "gap_x16": "16 times the longest gap of training",
}
# Whichever lookup goes wrong on such a split, the fault lies in what training showed.
CURES_OF_SPLITS = {"heldout_keys": "more keys in training"}
CORRUPTIONS = {
    "referent_document": "two keys swap",
    "referent_query": "the query changes",
    "pointer": "a pointer changes",
    "head_type": "the type changes",
    "value": "the value changes",
    "written_value": "the value changes",
    "instruction": "a write is dropped",
    "input": "an input changes",
}
SUBSETS = {
    "ancestor first": "the ancestor comes first",
    "referent first": "the queried record comes first",
}
