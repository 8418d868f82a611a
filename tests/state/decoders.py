"""Small seeded decoders, spelled as optimum and as ONNX Runtime's model builder spell theirs."""

import numpy as np

from tests.support import floats, ints, parse

LAYERS, WORDS, POSITIONS = 3, 50, 300
HEADS, GROUPS, SIZE = 4, 2, 16
WIDTH = HEADS * SIZE
STATE = {"past.*": "present.*"}
PASTS = [f"past.{layer}.{part}" for layer in range(LAYERS) for part in "kv"]
_HEADER = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>\n'


def _decoder(layers, inputs, body, size, **weights):
    names = [f"past.{layer}.{part}" for layer in range(layers) for part in "kv"]
    pasts = ", ".join(f'float[batch, {GROUPS}, past, {size}] "{name}"' for name in names)
    presents = pasts.replace('"past.', '"present.').replace(" past,", " total,")
    inputs = f"int64[batch, new] input_ids, int64[batch, total] attention_mask, {inputs}{pasts}"
    text = f"""{_HEADER} g ({inputs}) => (float[batch, new, {WORDS}] logits, {presents}) {{
        x0 = Gather(words, input_ids)
        {body}
        logits = MatMul(x{layers}, head) }}"""
    for i in range(layers):
        for seed, (name, heads) in enumerate(
            {"q": HEADS, "k": GROUPS, "v": GROUPS, "o": HEADS}.items()
        ):
            weights[f"w{name}{i}"] = floats(WIDTH, heads * SIZE, seed=4 * i + seed) / 8
    return parse(text, words=floats(WORDS, WIDTH), head=floats(WIDTH, WORDS) / 8, **weights)


def spelled_out(layers=LAYERS):
    """Each layer concatenates its cache, repeats its heads, and slices the mask to its length."""

    def layer(i):
        text = f"q{i} = MatMul(x{i}, wq{i})  qs{i} = Reshape(q{i}, split)"
        for p in "kv":
            text += f"""
            {p}{i} = MatMul(x{i}, w{p}{i})
            {p}s{i} = Reshape({p}{i}, split)
            {p}t{i} = Transpose<perm=[0, 2, 1, 3]>({p}s{i})
            "present.{i}.{p}" = Concat<axis=2>("past.{i}.{p}", {p}t{i})
            {p}u{i} = Unsqueeze("present.{i}.{p}", two)
            {p}e{i} = Expand({p}u{i}, copies)
            {p}n{i} = Shape<start=2>("present.{i}.{p}")
            {p}m{i} = Concat<axis=0>(batch_heads, {p}n{i})
            {p}r{i} = Reshape({p}e{i}, {p}m{i})"""
        return f"""{text}
            qt{i} = Transpose<perm=[0, 2, 1, 3]>(qs{i})
            turned{i} = Transpose<perm=[0, 1, 3, 2]>(kr{i})
            products{i} = MatMul(qt{i}, turned{i})
            scaled{i} = Mul(products{i}, scale)
            end{i} = Shape<start=2, end=3>(kr{i})
            bias{i} = Slice(bias, zero, end{i}, three)
            scores{i} = Add(scaled{i}, bias{i})
            p{i} = Softmax(scores{i})
            a{i} = MatMul(p{i}, vr{i})
            at{i} = Transpose<perm=[0, 2, 1, 3]>(a{i})
            am{i} = Reshape(at{i}, merge)
            o{i} = MatMul(am{i}, wo{i})
            x{i + 1} = Add({"placed" if i == 0 else f"x{i}"}, o{i})"""

    body = """
        places = Gather(table, position_ids)
        placed = Add(x0, places)
        mask_shape = Shape(attention_mask)  total = Gather(mask_shape, second)
        past_shape = Shape("past.0.k")  held = Gather(past_shape, third)
        ids_shape = Shape(input_ids)  count = Gather(ids_shape, second)
        last = Add(held, count)
        keys = Range(first, total, second)  rows = Range(held, last, second)
        queries = Unsqueeze(rows, one)
        causal = LessOrEqual(keys, queries)
        given = Cast<to=9>(attention_mask)  wide = Unsqueeze(given, middle)
        allowed = And(causal, wide)
        bias = Where(allowed, nothing, lowest)
    """ + "".join(map(layer, range(layers)))
    vectors = {"zero": [0], "one": [1], "two": [2], "three": [3], "middle": [1, 2]}
    vectors |= {"split": [0, 0, -1, SIZE], "merge": [0, 0, -1], "batch_heads": [0, HEADS]}
    return _decoder(
        layers,
        "int64[batch, new] position_ids, ",
        body,
        SIZE,
        table=floats(POSITIONS, WIDTH),
        copies=ints(1, 1, HEADS // GROUPS, 1, 1),
        scale=np.float32(SIZE**-0.5),
        nothing=np.float32(0),
        lowest=np.finfo(np.float32).min,
        **{name: np.int64(i) for i, name in enumerate(["first", "second", "third"])},
        **{name: ints(*items) for name, items in vectors.items()},
    )


def built(layers=LAYERS):
    """GroupQueryAttention, whose lengths come from the mask. The size of a head is only a name."""
    texts = (
        f"""
        q{i} = MatMul(x{i}, wq{i})  k{i} = MatMul(x{i}, wk{i})  v{i} = MatMul(x{i}, wv{i})
        a{i}, "present.{i}.k", "present.{i}.v" = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={GROUPS}, do_rotary=1>
            (q{i}, k{i}, v{i}, "past.{i}.k", "past.{i}.v", last, total, cos, sin)
        o{i} = MatMul(a{i}, wo{i})
        x{i + 1} = Add(x{i}, o{i})"""
        for i in range(layers)
    )
    body = """
        lengths = ReduceSum<keepdims=0>(attention_mask, one)
        less = Sub(lengths, one)  last = Cast<to=6>(less)
        shape = Shape(attention_mask)  width = Gather(shape, second)  total = Cast<to=6>(width)
    """ + "".join(texts)
    angles = floats(POSITIONS, SIZE // 2)
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    return _decoder(layers, "", body, "head_size", one=ints(1), second=np.int64(1), **tables)


def merged():
    """As in optimum's, the cached branch returns a placeholder for the encoder's keys."""
    text = """g (float[b, n, 8] x, float[b, frames, 8] heard, float[b, past, 8] "past.own",
                 float[b, frames, 8] "past.heard", bool[1] use_cache)
        => (float[b, n, 8] y, float[b, total, 8] "present.own",
            float[b, frames, 8] "present.heard") {
        y, "present.own", "present.heard" = If(use_cache) <
            then_branch = cached () => (y1, own1, none) {
                k1 = MatMul(x, w)
                own1 = Concat<axis=1>("past.own", k1)
                none = Constant<value=float[0, 1, 8] {}>()
                a1 = ReduceMean<axes=[1]>(own1)  b1 = ReduceMax<axes=[1]>("past.heard")
                c1 = Add(a1, b1)  y1 = Add(x, c1) },
            else_branch = first () => (y2, own2, keys) {
                own2 = MatMul(x, w)  keys = MatMul(heard, w)
                b2 = ReduceMax<axes=[1]>(keys)  y2 = Add(x, b2) }> }"""
    return parse(text, w=floats(8, 8) / 3)


def empty_cache(batch):
    return {name: np.zeros((batch, GROUPS, 0, SIZE), np.float32) for name in PASTS}


def steps(model, mask, counts):
    """The inputs of a prompt with this mask, and then of steps with so many tokens."""
    rng, names = np.random.default_rng(0), {each.name for each in model.graph.input}
    mask = np.array(mask, np.int64)
    for i, count in enumerate([mask.shape[1], *counts]):
        mask = np.pad(mask, ((0, 0), (0, count if i else 0)), constant_values=1)
        feed = {
            "input_ids": rng.integers(WORDS, size=(len(mask), count)),
            "attention_mask": mask,
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, -count:],
        }
        yield {name: x for name, x in feed.items() if name in names}


class FeedingBack:
    """The caller's own loop around `run`."""

    def __init__(self, run, cache):
        self.run, self.cache = run, dict(cache)

    def __call__(self, feed):
        outputs = self.run(feed | self.cache)
        for name in self.cache:
            if (present := outputs.pop(name.replace("past.", "present."))).size:
                self.cache[name] = present
        return outputs
