"""The fast array parser and the exact one agree, on what they give and on what they refuse."""

import json
import random

import numpy as np
import pytest

from tracemill.errors import BadRecord
from tracemill.model.arrays import BOOL, FLOAT32, INT32, vector
from tracemill.model.jsontext import loads
from tracemill.reading.fastarrays import parse_arrays
from tracemill.reading.framing import Frame
from tracemill.reading.token_json import TokenArrayDecoder, decode_frame

ODD = (
    "null|NaN|Infinity|-Infinity|nan|inf|-0|-0.0|0|00|01|-01|-1|+1|1.|.5|-.5|1e|1e5|1E-3|1.e3|1e+|0x10|1_0|1e999|"
    "3.5e38|1e-60|2147483647|2147483648|-2147483649|99999999|100000000|18446744073709551616|true|false|tru|falsee|"
    "True|١|-|{}|1.0|| |1 2| 1|1 |\t1|\0|\1|tr ue|1.2.3"
).split("|")
PLAIN = {
    INT32: lambda rng: str(rng.randrange(10 ** rng.randint(1, 8))),
    FLOAT32: lambda rng: repr(
        rng.choice([round(-rng.expovariate(1), 4), -(rng.random() ** 9), rng.uniform(-1e9, 1e9)])
    ),
    BOOL: lambda rng: rng.choice(["true", "false"]),
}


def array_text(rng, dtype, odd):
    items = [PLAIN[dtype](rng) for _ in range(rng.randint(1, 30))]
    if dtype == BOOL:
        items = [item for item in items[: rng.choice([1, 3, 30])] for _ in range(rng.randint(1, 9))]
    if odd:
        items[rng.randrange(len(items))] = rng.choice(ODD)
    text = rng.choice([",", ", "]).join(items)
    if odd and text and rng.random() < 0.3:
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", ",", " ", "e", "t", "f", ".", "-"]) + text[at + rng.randint(0, 1) :]
    return text.encode() or b" "


def exactly(text, dtype):
    try:
        return vector(loads(b"[%s]" % text), dtype, "array")
    except BadRecord:
        return None


@pytest.mark.parametrize("dtype", PLAIN, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_fast_and_exact_parsers_agree(dtype, seed):
    rng = random.Random(seed)
    odd = [rng.random() < 0.4 for _ in range(2000)]
    texts = [array_text(rng, dtype, is_odd) for is_odd in odd]
    for text, is_odd, fast in zip(texts, odd, parse_arrays(texts, dtype), strict=True):
        assert is_odd or fast is not None, f"plain input missed the fast path: {text}"
        if fast is not None:
            exact = exactly(text, dtype)
            assert exact is not None, f"the fast parser took {text}"
            assert (fast.dtype, fast.tobytes()) == (exact.dtype, exact.tobytes()), text


def test_short_decimals_agree_with_the_exact_parser():
    rng = random.Random(0)
    every = [f"{sign}{n / 10**4}" for sign in ("", "-") for n in range(1, 1_005_000, 37)]
    assert parse_arrays([text := ",".join(every).encode()], FLOAT32)[0].tobytes() == exactly(text, FLOAT32).tobytes()
    for _ in range(6000):
        parts = ("".join(rng.choices("0012345679" * 3 + "-.,e", k=rng.randint(0, most))) for most in (3, 6))
        text = f"{'1.5,' * rng.choice([1, 100])}{rng.choice(['', '-'])}{'.'.join(parts)},-0.0".encode()
        (fast,), exact = parse_arrays([text], FLOAT32), exactly(text, FLOAT32)
        assert fast is None or (exact is not None and fast.tobytes() == exact.tobytes()), text


def test_runs_longer_than_the_prepared_ramp_are_parsed():
    for values in ([False] * 70_000 + [True] * 3, [False] * 3 + [True] * 70_000):
        assert parse_arrays([json.dumps(values)[1:-1].encode()], BOOL)[0].tolist() == values


def test_lifting_changes_nothing_but_the_type_of_arrays():
    rng = random.Random(0)
    types = {"ids": INT32, "mask": BOOL, "logprobs": FLOAT32}
    decoder = TokenArrayDecoder(types, lambda record: record.get("nodes", []))

    def line():
        def arrays():
            return ", ".join(f'"{k}": [{array_text(rng, t, rng.random() < 0.03).decode()}]' for k, t in types.items())

        decoy = json.dumps('"ids": [1, 2] "mask":[true] \\' + "x" * 1000)
        key = rng.choice(["ids", 'odd\\"ids', "other"])
        return f'{{"text": {decoy}, "info": {{"{key}": [0.1, 2], "mask": [[1]]}}, "nodes": [{{{arrays()}}}]}}'.encode()

    def comparable(record):
        for node in record["nodes"]:
            for key, dtype in types.items():
                try:
                    node[key] = vector(node[key], dtype, key).tobytes()
                except BadRecord as error:
                    node[key] = str(error)
        return record

    frames = [Frame(number, line()) for number in range(1500)]
    lifted = 0
    for frame, (got_frame, got, _) in zip(frames, decoder.decode(frames), strict=True):
        want_frame, want, _ = decode_frame(frame)
        assert got_frame == want_frame
        if want is not None:
            lifted += type(got["nodes"][0]["ids"]) is np.ndarray
            assert comparable(got) == comparable(want)
    assert lifted > 1000
