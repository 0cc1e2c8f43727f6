"""Shapes from CSV files, logs and the command line."""

import pytest
from cases import ACCURATE, BLOCKWISE, FAST, exact_case
from hypothesis import given
from hypothesis import strategies as st

from fp8gemm._core.problem import Problem, Variant
from fp8gemm._core.runtime import shape_log
from fp8gemm._core.shape_list import Shape, parse_shape, read_shapes


@pytest.mark.parametrize(
    "data",
    [
        b"m,n,k\n16,4096,14336\n1,576,128\n",
        b'm,n,k,note\n16,4096,14336,"two\nlines"\n1,576,128,\n',
        b"# m,n,k\n16,4096,14336\n1,576,128\n",
        b"\xef\xbb\xbfM;N;K\r\n16;4.096;14.336\r\n;;\r\n1;576;128",
        b'Shapes, for M and N\n\nk , N , m , note\n14336,"4,096",16.0,"a, b"\n128,576,1,\n',
        "m\tn\tk\r16\t4096\t14336\rm\tn\tk\r1\t576\t128\r16\t4096\t14336\r".encode("utf-16"),
    ],
    ids=[
        "plain",
        "a line break in a cell",
        "from numpy",
        "european spreadsheet",
        "title and notes",
        "unicode text with repeats",
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data)
    assert read_shapes(tmp_path / "shapes.csv") == [Shape(16, 4096, 14336), Shape(1, 576, 128)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\nm,n,k\n", "line 1: these sizes come before a header"),
        ("a,b\n", "no shapes under a header"),
        ("m,n,k\n1.6E+01,2,3\n", "line 2: m is '1.6E"),
        ("band,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3: a total is no shape"),
        ("m,n,k,recipes\n1,2,3,blockwise\n", "line 1: .*'recipes'; did you mean 'recipe'"),
        ("m,n,k,band\n1,2,3,caf\xe9\n", "line 2: the band is not in UTF-8"),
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
    (tmp_path / "shapes.csv").write_text(text, "cp1252")
    with pytest.raises(ValueError, match=message):
        read_shapes(tmp_path / "shapes.csv")


def test_no_column_is_left_out_without_a_word(tmp_path):
    (tmp_path / "shapes.csv").write_text("B,m,n,k\n8,1,2,3\n")
    with pytest.warns(UserWarning, match="the column 'b' was left out"):
        assert read_shapes(tmp_path / "shapes.csv") == [Shape(1, 2, 3)]


def test_duplicates_do_not_count_towards_the_limit(tmp_path):
    rank = "m,n,k\n" + "".join(f"{m},64,64\n" for m in range(1, 30_001))
    (tmp_path / "shapes.csv").write_text(rank * 8)
    assert len(read_shapes(tmp_path / "shapes.csv")) == 30_000


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@given(st.sampled_from(["", "gr\xf6\xdfe", "caf\xe9 \u20ac", "a+b (c)", "%&/"]), st.integers(1, 99))
def test_any_usual_encoding_is_read(tmp_path_factory, encoding, band, rows):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    lines = ["m;n;k;band", *(f"{m};64;32;{band}" for m in range(1, rows + 1))]
    path.write_bytes("\r\n".join(lines).encode(encoding))
    assert read_shapes(path) == [Shape(m, 64, 32, band=band) for m in range(1, rows + 1)]


@pytest.mark.filterwarnings("ignore:.*left out")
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
    monkeypatch.setattr(shape_log, "_logged", set())
    return tmp_path / "log.csv"


def test_a_log_reads_back_whole(log):
    rare = Variant.of(recipe="blockwise", blocks="1x128-1x128", a_dtype="e5m2", out_dtype="fp32")
    problems = [Problem(1, 2, 3, FAST), Problem(4, 5, 6, rare, groups=7)]
    for problem in problems * 2:
        shape_log.record(problem)
    assert logged(log) == problems
    assert len(log.read_text().splitlines()) == 3


@pytest.mark.gpu
def test_calls_are_logged(log):
    exact_case(11, 88, 176, FAST, "cuda").check()
    assert logged(log) == [Problem(11, 88, 176, FAST)]


def test_a_log_that_an_earlier_release_began_can_be_added_to(log):
    log.write_text("m,n,k,groups,recipe\r\n9,8,7,1,rowwise\r\n")
    shape_log.record(Problem(1, 2, 3, FAST))
    assert logged(log) == [Problem(9, 8, 7), Problem(1, 2, 3, FAST)]
