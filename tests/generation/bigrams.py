"""The smallest language model: the next logits are the last id's row of a table."""

import numpy as np

from tests.support import ints, parse


def bigram(table, ids="input_ids", logits="logits", past="past", present="present", others=""):
    text = f"""g (int64[batch, new] {ids}, float[batch, past_length, 1] {past} {others})
        => (float[batch, new, {table.shape[1]}] {logits}, float[batch, total, 1] {present}) {{
        {logits} = Gather(table, {ids})
        floats = Cast<to = 1>({ids})
        keys = Unsqueeze(floats, last)
        {present} = Concat<axis = 1>({past}, keys) }}"""
    return parse(text, table=table.astype(np.float32), last=ints(2))


COUNTING = np.roll(np.eye(5), 1, 1)  # each id is followed by the next
