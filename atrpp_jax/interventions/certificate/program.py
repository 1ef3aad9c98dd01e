"""`program`: what does the query carry, block by block?

The residual stream of a query's last token is replaced by that of another document's query. A
hypothesis's score is how often the model then gives the answer that it predicts: the interchange
intervention accuracy of Geiger et al. (2022).
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Int

from atrpp_jax.interventions.certificate import hypotheses
from atrpp_jax.interventions.certificate.reader import Reader
from atrpp_jax.interventions.certificate.scores import Score, Subsets, agreement_score


def measure_program(
    reader: Reader,
    tokens: Int[np.ndarray, "examples time"],
    position: Int[np.ndarray, " examples"],
    predicted: hypotheses.Predicted,
    chance: float,
    subsets: Subsets,
) -> list[Score]:
    """Each hypothesis at each block's input. One more `block` stands for the last one's output.

    A case is in the subset of its donor, since it is the donor's stream that is read.
    """
    count, config = len(tokens), reader.model.config
    chunks = reader.chunks(*tokens.shape)

    # Each example's own run, which makes it a donor.
    block_inputs = np.empty((count, config.layers, config.width), np.float32)
    own_answer = np.empty(count, int)
    for rows in chunks:
        answers = reader.answer(reader.read(tokens[rows]), tokens[rows], position[rows])
        block_inputs[rows] = answers.block_inputs
        own_answer[rows] = answers.log_probabilities.argmax(-1)

    # Each example as a receiver. Its document is read again, so that few carries are held at once.
    cases = hypotheses.telling_cases(predicted)
    given = {name: np.empty((config.layers + 1, count), int) for name in cases}
    for rows in chunks:
        carry = reader.read(tokens[rows])
        for name, (donor, _, _) in cases.items():
            for block in range(config.layers):
                copied = block_inputs[donor[rows], block]
                answers = reader.answer(carry, tokens[rows], position[rows], block, copied)
                given[name][block, rows] = answers.log_probabilities.argmax(-1)
            given[name][-1, rows] = own_answer[donor[rows]]  # Only the readout is left.

    return [
        {
            "hypothesis": name,
            "block": block,
            "chance": chance,
            "subset": subset,
            **agreement_score((given[name][block] == answer)[is_used & members[donor]]),
        }
        for name, (donor, answer, is_used) in cases.items()
        for block in range(config.layers + 1)
        for subset, members in subsets.items()
    ]
