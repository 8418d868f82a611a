"""What `generate` and its companions refuse, and that the conversation is then as it was."""

import numpy as np
import pytest

import jaxgraph
from tests.generation import cases
from tests.generation.bigrams import COUNTING, bigram
from tests.graphs import compilations
from tests.support import floats, ints, parse


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": []}, "a prompt is empty"),
        ({"input_ids": [[]]}, "a prompt is empty"),
        ({"input_ids": [[1], []]}, "a prompt is empty"),
        *(
            ({"input_ids": ids}, "must be rows of whole numbers")
            for ids in ([1, 2], "ab", None, [[1.5]], [[True]], [[[1]]], [[2**70]], np.array(1))
        ),
        ({"input_ids": [[1, 50]]}, "row 0 of input_ids has the id 50, .* vocabulary of 50"),
        ({"input_ids": [[-1]]}, "the id -1"),
        ({"input_ids": [[2**32]]}, "outside the vocabulary"),
        ({"input_ids": [[1], [2]]}, "has 1 rows, but input_ids has 2"),
        ({"input_ids": [[1] * 296]}, "past the model's limit of 300 positions"),
        ({"max_new_tokens": 296}, "6 ids and max_new_tokens=296 go past"),
        *(({"max_new_tokens": n}, "max_new_tokens must be") for n in (0, -1, 2.0, None, True)),
        *(({"temperature": x}, "temperature must be") for x in (-0.1, np.nan, np.inf, "hot")),
        *(({"top_k": k}, "top_k must be") for k in (0, 1.5)),
        *(({"top_p": p}, "top_p must be") for p in (0, 1.1, np.nan)),
        *(({"repetition_penalty": x}, "repetition_penalty must be") for x in (0, -1)),
        ({"num_beams": 0}, "num_beams must be"),
        ({"num_beams": 2, "temperature": 1}, "beam search does not sample"),
        ({"eos_token_id": [1, 50]}, "eos_token_id has the id 50"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"inputs": [1]}, "inputs must map"),
        ({"inputs": {"attention_mask": [[1]]}}, "cannot give 'attention_mask'"),
    ],
    ids=lambda each: str(each)[:40],
)
@pytest.mark.parametrize("name", cases.SEEDED)
def test_a_bad_request(name, arguments, message):
    decoder = cases.model(name).with_state()
    rows = cases.joined([[1, 2, 3]], decoder.generate([[1, 2, 3]], max_new_tokens=2), [[4]])
    for call in (decoder.generate, decoder.stream):
        with compilations() as seen, pytest.raises(jaxgraph.Error, match=message):
            call(**{"input_ids": [[4]], "max_new_tokens": 1} | arguments)
        assert not seen
    assert decoder.generate([[4]], max_new_tokens=2) == cases.greedy(name, rows, 2)


@pytest.mark.parametrize("name", ["gpt2", "whisper"])
def test_the_last_position_can_be_used(name):
    inputs = {"encoder_hidden_states": cases.encoder_states()} if name == "whisper" else {}
    decoder, record = cases.model(name).with_state(), cases.recorded(f"tiny-{name}", "greedy")
    with pytest.raises(jaxgraph.Error, match="limit of 64 positions"):
        decoder.generate(record["turns"][0], max_new_tokens=45, inputs=inputs)
    replies = decoder.generate(record["turns"][0], max_new_tokens=44, inputs=inputs)
    assert [row[:10] for row in replies] == record["replies"][0]
    assert list(map(len, replies)) == [44] * 3


def test_a_limit_that_only_a_step_finds():
    proto = parse(
        """g (int64[b, n] input_ids, int64[b, n] position_ids, float[b, p, 5] past)
        => (float[b, n, 5] logits, float[b, t, 5] present) {
            doubled = Mul(position_ids, two)
            places = Gather(table, doubled)  words = Gather(next, input_ids)
            logits = Add(words, places)  present = Concat<axis = 1>(past, words) }""",
        table=np.zeros((9, 5), np.float32),
        next=COUNTING.astype(np.float32),
        two=ints(2),
    )
    decoder = jaxgraph.load(proto).with_state()
    assert decoder.generate([[0]], max_new_tokens=1) == [[1]]
    with pytest.raises(jaxgraph.Error, match="the index 10 is out of range"):
        decoder.generate([[3]], max_new_tokens=4)
    assert decoder.generate([[3]], max_new_tokens=3) == [[4, 0, 1]]
    assert decoder.state["past"].argmax(2).tolist() == [[1, 2, 4, 0, 1]]  # each id plus one


@pytest.mark.parametrize("settings", [{}, {"temperature": 1e-3}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("logit", [np.nan, np.inf, -np.inf])
def test_logits_that_are_no_numbers(logit, settings):
    table = COUNTING.copy()
    table[3] = logit
    with pytest.raises(jaxgraph.Error, match="logits for row 0 are NaN or infinite"):
        jaxgraph.load(bigram(table)).with_state().generate([[2]], max_new_tokens=2, **settings)


def test_other_names():
    model = jaxgraph.load(bigram(COUNTING, "tokens", "scores", "memory", "grown"))
    with pytest.raises(jaxgraph.Error, match=r"looked for inputs 'past_key_values\*'.*with_state"):
        model.with_state()
    state, names = {"memory": "grown"}, {"input_ids": "tokens", "logits": "scores"}
    with pytest.raises(jaxgraph.Error, match=r"looked for an input 'input_ids' or .*names="):
        model.with_state(state).generate([[0]], max_new_tokens=1)
    for wrong, message in [
        ({"ids": "tokens"}, "no role 'ids'"),
        ({"input_ids": "token"}, "no input 'token'. Did you mean"),
        ({"input_ids": "tokens"}, "looked for an output 'logits'"),
        (names | {"input_ids": "memory"}, "needs 2 axes"),
        (["tokens"], "names must map"),
    ]:
        with pytest.raises(jaxgraph.Error, match=message):
            model.with_state(state, names=wrong)
    assert model.with_state(state, names=names).generate([[3]], max_new_tokens=3) == [[4, 0, 1]]


def test_an_input_that_only_the_user_can_give():
    decoder = cases.model("whisper").with_state()
    with pytest.raises(jaxgraph.Error, match="needs the input 'encoder_hidden_states'"):
        decoder.generate([[1]], max_new_tokens=1)
    with pytest.raises(jaxgraph.Error, match="has the shape"):
        decoder.generate([[1]], max_new_tokens=1, inputs={"encoder_hidden_states": floats(10, 16)})


@pytest.mark.parametrize("has_generated", [False, True])
def test_bad_rows_and_lengths(has_generated):
    decoder = jaxgraph.load(bigram(COUNTING)).with_state()
    with pytest.raises(jaxgraph.Error, match="no state yet"):
        decoder.select([0])
    if has_generated:
        decoder.generate([[0, 1], [2, 3]], max_new_tokens=1)
    else:
        decoder.run({"input_ids": [[0, 1, 2], [2, 3, 4]]})
    for rows in ([], [2], [-3], [0.0], [True], [[0]], 0):
        with pytest.raises(jaxgraph.Error, match=r"select takes|there is no row"):
            decoder.select(rows)
    for length in (-1, 4, 1.0, None, [1]):
        with pytest.raises(jaxgraph.Error, match="a length from 0 to 3"):
            decoder.rewind(length)
    decoder.generate([[1], [1]], max_new_tokens=1)
    assert decoder.state["past"][..., 0].tolist() == [[0, 1, 2, 1], [2, 3, 4, 1]]


def test_a_recurrent_state_can_be_reordered_but_not_rewound():
    proto = parse("""g (float[batch, 2] x, float[1, batch, 2] sum) => (y, float[1, batch, 2] next) {
        next = Add(sum, x)  y = Identity(next) }""")
    stream, x = jaxgraph.load(proto).with_state({"sum": "next"}), floats(3, 2)
    stream.run({"x": x})
    stream.select([2, 0])
    assert np.array_equal(stream.state["sum"][0], x[[2, 0]])
    assert np.array_equal(stream.run({"x": x[:2]})["y"][0], x[[2, 0]] + x[:2])
    with pytest.raises(jaxgraph.Error, match=r"'sum' .* is no cache"):
        stream.rewind(0)


def test_a_cache_that_the_model_cuts_to_a_window():
    proto = parse(
        """g (int64[b, n] input_ids, int64[b, p] past)
        => (float[b, n, 5] logits, int64[b, t] present) {
            logits = Gather(next, input_ids)  all = Concat<axis = 1>(past, input_ids)
            present = Slice(all, start, stop, axis) }""",
        next=COUNTING.astype(np.float32),
        **{"start": ints(-2), "stop": ints(2**40), "axis": ints(1)},
    )
    with pytest.raises(jaxgraph.Error, match=r"3 ids took 'past' from i64\[1,0\] to i64\[1,2\]"):
        jaxgraph.load(proto).with_state().generate([[1, 2, 3]], max_new_tokens=1)
