"""Shapes from CSV files, logs, the command line and models' config.json."""

import json

import pytest
from cases import ACCURATE, BLOCKWISE, FAST, exact_case
from hypothesis import given
from hypothesis import strategies as st

from fp8gemm._problem import shape_list as _shape_list
from fp8gemm._problem.problem import Problem, Variant
from fp8gemm._problem.shape_list import Shape, parse_shape, read_shapes
from fp8gemm._tools.tune.model_shapes import model_shapes


@pytest.mark.parametrize(
    "data",
    [
        b"m,n,k\n16,4096,14336\n1,576,128\n",
        b"note,m,n,k\n,1.6E+01,4096,1.4336E+04\n,1,576,128\nTotal,17,4672,14464\n",
        b"\xef\xbb\xbfM;N;K\r\n16;4.096;14.336\r\n;;\r\n1;576;128",
        b'Shapes, for M and N\n\nk , N , m , note\n14336,"4,096",16.0,"a, b"\n# c\n128,576,1,\n',
        "m\tn\tk\r16\t4096\t14336\rm\tn\tk\r1\t576\t128\r16\t4096\t14336\r".encode("utf-16"),
    ],
    ids=[
        "plain",
        "exponents and a total",
        "european spreadsheet",
        "title and notes",
        "unicode text with repeats",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data)
    assert read_shapes(tmp_path / "shapes.csv") == [Shape(16, 4096, 14336), Shape(1, 576, 128)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n", "no shapes under a header"),
        ("m,n,k\n1,2\n", "line 2: k is ''"),
        ("m,n,k\n1,2,3\n1,4,096,3\n", "line 3: there are more cells than columns"),
        ("m,n,k\n1.5,2,3\n", "line 2: m is '1.5'"),
        ("m,n,k\n0,2,3\n", "line 2: m is 0"),
        ("m,n,k\n1,2,9999999999\n", "line 2: k is 9999999999"),
        ("m,n,k,m\n1,2,3,4\n", "two columns named m"),
        ("m,n,k,recipe\n1,2,3,rowwize\n", "line 2: recipe is 'rowwize'"),
        ("m,n,k\n#DIV/0!,2,3", "line 2: m is '#DIV/0!'"),
        ("m;n;k\n#N/A;2;3", "line 2: m is '#N/A'"),
    ],
)
def test_a_fault_names_its_line(tmp_path, text, message):
    (tmp_path / "shapes.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_shapes(tmp_path / "shapes.csv")


@given(st.text('mnk,;"\n\r 0123456789.x\0', max_size=60))
def test_any_text_gives_shapes_or_a_clear_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("m,n,k\n" + text)
    try:
        assert all(shape.problems([ACCURATE]) for shape in read_shapes(path))
    except ValueError as error:
        assert str(error).startswith(str(path))


def test_shapes_on_the_command_line():
    assert parse_shape("16X4096 x 512") == Shape(16, 4096, 512)
    assert parse_shape("8x1x2x3") == Shape(1, 2, 3, groups=8)
    with pytest.raises(ValueError, match="MxNxK"):
        parse_shape("16,4096,512")


def test_a_rows_own_words_outrank_the_options():
    shape = Shape(1, 2, 3, words=(("recipe", "rowwise"), ("accumulation", "fast")))
    assert shape.problems([BLOCKWISE, ACCURATE]) == [Problem(1, 2, 3, FAST)]


def logged(path):
    return [problem for shape in read_shapes(path) for problem in shape.problems([BLOCKWISE])]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GEMM_SHAPE_LOG", str(tmp_path / "log.csv"))
    monkeypatch.setattr(_shape_list, "_logged", set())
    return tmp_path / "log.csv"


def test_a_log_reads_back_whole(log):
    rare = Variant.of(recipe="blockwise", blocks="1x128-1x128", a_dtype="e5m2", out_dtype="fp32")
    problems = [Problem(1, 2, 3, FAST), Problem(4, 5, 6, rare, groups=7)]
    for problem in problems * 2:
        _shape_list.record(problem)
    assert logged(log) == problems
    assert len(log.read_text().splitlines()) == 3


@pytest.mark.gpu
def test_calls_are_logged(log):
    exact_case(11, 88, 176, FAST, "cuda").check()
    assert logged(log) == [Problem(11, 88, 176, FAST)]


def weights(tmp_path, config, ranks):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return {(shape.n, shape.k) for shape in model_shapes(tmp_path, ranks, [1])}


LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def test_a_llama_on_two_ranks(tmp_path):
    attention = {(3072, 4096), (2048, 4096), (512, 4096), (4096, 2048)}
    assert weights(tmp_path, {"text_config": LLAMA}, 2) == attention | {
        (14336, 4096),
        (7168, 4096),
        (4096, 7168),
    }
    with pytest.raises(ValueError, match="num_attention_heads is 32, which 3 ranks cannot share"):
        weights(tmp_path, LLAMA, 3)
    with pytest.raises(ValueError, match=r"config\.json: hidden_size is None"):
        weights(tmp_path, {}, 1)


def test_latent_attention(tmp_path):
    config = {
        **{"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128},
        **{"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128},
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128},
        **{"n_shared_experts": 1, "moe_intermediate_size": 2048},
    }
    expected = {(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (7168, 2048)}
    assert expected <= weights(tmp_path, config, 1)
