"""Dispatch: reading tables, layering them, and what the shipped ones choose."""

import codecs
import contextlib
import itertools
import os
import random
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
from cases import ACCURATE, BLOCKWISE, MAIN_VARIANTS, shipped_table_name
from hypothesis import assume, given
from hypothesis import strategies as st

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch import choose, reachability
from fp8gemm._core.dispatch.choice import coarse_m, rows_alike
from fp8gemm._core.dispatch.cost_model import CostModel
from fp8gemm._core.dispatch.layers import shipped_tables
from fp8gemm._core.dispatch.table_file import TableError, read_table
from fp8gemm._core.dispatch.table_writer import format_table, write_table
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import Target, architecture_with
from fp8gemm._core.problem import MAX_DIMENSION, VOCABULARY, Problem, Variant, all_variants

SM90 = ARCHITECTURES["sm90"]
H100 = Target(SM90, "NVIDIA H100 80GB HBM3", 132)
SAMPLE = Path(__file__).parents[1] / "data" / "table_format_1.toml"
TILE = "config = { tile = [64, 24] }\n"
sizes = st.one_of(st.integers(1, 9000), st.integers(1, MAX_DIMENSION))


def rule(conditions, config=TILE):
    return f"[[rule]]\n{conditions}\n{config}"


def test_a_table_of_format_1_reads_whole():
    table = read_table(SAMPLE)
    assert (table.card, table.sm_count, table.measured_on) == ("H100", 132, "an H100")
    first, second = table.rules
    assert first.condition.sizes == {"m": (1, 16), "n": (4096, 4096), "k": (1024, MAX_DIMENSION)}
    assert first.config == Config(
        (64, 16, 128), transposed=True, split_k=2, stages=8, share_sm=True
    )
    assert second.torch_is_faster and second.config.stream_k and second.config.raster == "m"
    ((_, model),) = table.models
    assert model.coefficients["launch"] == 1.25
    assert (len(model.candidates), model.correction["tile_m"]) == (2, (0.5, -0.25))


def test_writing_a_table_loses_nothing(tmp_path):
    for table in (read_table(SAMPLE), *shipped_tables("sm90")):
        (tmp_path / "copy.toml").write_text(format_table(table))
        copy = read_table(tmp_path / "copy.toml")
        assert replace(copy, name=table.name) == table


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: text.replace("recipe", "RECIPE").replace("[rule", "[Rule").encode(),
    ],
    ids=["bom and crlf", "utf-16 and cr", "letter case"],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "saved.toml").write_bytes(save(SAMPLE.read_text()))
    assert read_table(tmp_path / "saved.toml").rules == read_table(SAMPLE).rules


def test_a_word_processors_quotes_are_refused_with_their_line(table_file):
    with pytest.raises(TableError, match=r"line \d+, column 10"):
        read_table(table_file(rule("recipe = \u201crowwise\u201d")))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (rule("m = 1") + rule("m = 2").replace("[[rule", "[[Rule"), "use one letter case"),
        ("rules = 3", "unknown key 'rules'; did you mean 'rule'"),
        (rule("m = 1") + rule("recipie = 'rowwise'"), "rule 2: .*unknown key 'recipie'"),
        (rule("", "config = { tile = [256, 256] }"), "rule 1: .* is illegal: .*registers"),
        (rule("accumulation = 'fast'", "config = { tile = [192, 208] }"), "one MMA has to fit"),
        (rule("", "config = { tile = [64, 64], stream_k = true }"), "has no stream_k setting"),
        (rule("", "config = { tile = [64, 64], schedule = 'a; b' }"), "schedule is 'a; b'"),
        (rule("", "config = { tile = [64, 64], transposed = 1 }"), "transposed is 1"),
        (rule("m = 4", ""), "rule 1: it has no config"),
        (rule("m = [9, 3]"), "rule 1: it can never match: m runs from 9 down to 3"),
        (rule("k = 99999999999"), "k is 99999999999; use an integer from 1 to"),
        (rule("recipe = 'blockwise'\naccumulation = 'fast'"), "rule 1: it can never match"),
        (
            rule("m = [1, 64]") + rule("m = 16\nn = 8"),
            "rule 2: it can never match, because rule 1 ",
        ),
        (rule("m = [1, 8]") + rule("m = [9, 32]") + rule("m = [4, 20]"), "rule 3: .*rule 1 and 2"),
        (rule("m = 1\nM = 2"), "written in two ways"),
        ("[[model]]\ncandidates = [{ tile = [64, 64], stages = 1 }]", "model 1: candidates 1"),
        ("[[model]]\ncandidates = [{ tile = [64, 64] }]\ncorrection.k = [1]", "correction takes"),
        ("[[torch_is_faster]]\nresults_per_sm = [9, 3]", "torch_is_faster 1: it can never match"),
        ("[[rule]\n", "line 3"),
    ],
)
def test_a_fault_is_reported_with_file_entry_and_reason(table_file, body, message):
    path = table_file(body)
    with pytest.raises(TableError, match=f"^{path}: .*{message}"):
        fp8gemm.load_table(path)


def test_other_formats_and_huge_files_are_refused(table_file, tmp_path):
    with pytest.raises(TableError, match="format 3 is newer"):
        read_table(table_file("novelty = 1", header="format = 3\n"))
    with pytest.raises(TableError, match="must start with format = 2"):
        read_table(table_file("", header=""))
    with pytest.raises(TableError, match="larger than 16 MiB"):
        read_table(table_file("#" * 2**24))
    with pytest.raises(TableError, match="No such file"):
        read_table(tmp_path / "absent.toml")


def test_a_region_marks_what_cost_models_choose_in_it_but_no_rule(table_file):
    region = "[[Torch_Is_Faster]]\nk = 640\nresults_per_sm = [1000, 2000]\n"
    fp8gemm.load_table(table_file(region + rule("m = 48")))
    for m, k, sm_count, marked in (
        (32, 640, 100, True),
        (32, 640, 50, False),
        (16, 640, 100, False),
        (32, 768, 100, False),
        (48, 640, 100, False),
    ):
        assert fp8gemm.explain(m, 4096, k, arch="sm90", sm_count=sm_count).torch_is_faster == marked


def test_a_rule_behind_one_that_is_illegal_for_some_variants_is_reachable(table_file):
    fp8gemm.load_table(table_file(rule("", "config = { tile = [128, 256] }\n") + rule("")))
    assert fp8gemm.explain(9, 9, 9, arch="sm90", use_fast_accum=True).rule == 1
    assert fp8gemm.explain(9, 9, 9, arch="sm90").rule == 2


@given(st.data())
def test_any_damage_gives_a_table_or_a_clear_error(tmp_path_factory, data):
    text = bytearray(SAMPLE.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(text)))
        pieces = st.sampled_from([b"[]", b"{}", b"true", b"-1", b"nan", b'"x"', b"[[1]]", b"\n"])
        text[start : start + data.draw(st.integers(0, 9))] = data.draw(
            pieces | st.binary(max_size=4)
        )
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes(text)
    try:
        assert read_table(path).arch is SM90
    except TableError as error:
        assert str(error).startswith(str(path))


def test_later_tables_lie_on_top_and_pass_on_what_they_do_not_name(table_file):
    wide = table_file(rule("m = [1, 100]"), "wide.toml")
    narrow = table_file(rule("m = 1") + rule("m = 7"), "narrow.toml")
    fp8gemm.load_table(wide)
    fp8gemm.load_table(narrow)
    choices = [fp8gemm.explain(m, 520, 520, arch="sm90") for m in (7, 8, 101)]
    assert [(Path(c.file).name, c.rule) for c in choices] == [
        ("narrow.toml", 2),
        ("wide.toml", 1),
        (shipped_table_name(), None),
    ]
    assert choices[0].config["tile"] == (64, 24, 128)
    assert "a prior" in str(choices[0])


@pytest.mark.parametrize(
    ("scope", "applies"),
    [("card = 'h100'", True), ("card = 'H10'", False), ("sm_count = 114", False)],
)
def test_a_table_keeps_to_its_scope(table_file, scope, applies):
    path = table_file(f"{scope}\n{rule('')}")
    fp8gemm.load_table(path)
    assert (choose(Problem(8, 8, 8), H100).file == str(path)) == applies


def test_variables_name_tables_and_the_mode(table_file):
    split = table_file(rule("m = 1", "config = { tile = [64, 64], split_k = 2 }"), "split.toml")
    paths = os.pathsep.join(map(str, (split, table_file(rule("")))))
    program = "import fp8gemm; print(fp8gemm.explain(1, 64, 512, arch='sm90').config.tile)"
    for invariant, tile in (("0", "(64, 64, 128)"), ("1", "(64, 24, 128)")):
        variables = {**os.environ, "FP8GEMM_TABLES": paths, "FP8GEMM_BATCH_INVARIANT": invariant}
        assert (
            subprocess.check_output(
                [sys.executable, "-c", program], env=variables, text=True
            ).strip()
            == tile
        )


def test_tables_know_every_variant_that_words_can_name():
    named = set()
    for words in itertools.product(*VOCABULARY.values()):
        with contextlib.suppress(ValueError):
            named.add(Variant.of(**dict(zip(VOCABULARY, words, strict=True))))
    assert sorted(all_variants()) == sorted(named)


@pytest.mark.parametrize("arch", ARCHITECTURES.values(), ids=ARCHITECTURES)
@given(sizes, sizes, sizes, st.sampled_from(all_variants()), st.integers(1, 170), st.booleans())
def test_every_problem_gets_a_legal_configuration(arch, m, n, k, variant, sm_count, invariant):
    types = (variant.a_dtype, variant.b_dtype, variant.grouping)
    assume(arch.name != "sm89" or not variant.microscaled or types == ("bf16", "e2m1", "none"))
    assume(not variant.chain.quantizes)  # Layers do without, where no table has it.
    k += -k % (4 if variant.recipe == "mxfp6" else 2) * variant.microscaled
    problem, target = Problem(m, n, k, variant), Target(arch, "any card", sm_count)
    with fp8gemm.batch_invariant() if invariant else contextlib.nullcontext():
        config = choose(problem, target).config
    assert arch.why_illegal(config, variant) is None
    assert (
        Config.parse(config, arch.name) == config
        and config.swizzle >= 1
        and config.raster != "auto"
    )


@pytest.mark.parametrize(
    ("capability", "name"), [((8, 9), "sm89"), ((10, 3), "sm100"), ((12, 1), "sm120")]
)
def test_a_family_of_gpus_shares_kernels_and_a_prior(capability, name):
    assert architecture_with(capability).name == name
    assert fp8gemm.explain(16, 4096, 4096, "blockwise", name).measured_on is None


@pytest.mark.parametrize(
    ("config", "message"),
    [("tile = [128, 256]", "99 KB"), ("tile = [128, 128], schedule = 'pingpong'", "can race")],
)
def test_what_sm120_cannot_run_is_refused_when_the_table_loads(table_file, config, message):
    body = rule("", f"config = {{ family = 'collective', {config} }}")
    with pytest.raises(TableError, match=message):
        read_table(table_file(body, header="format = 1\narch = 'sm120'\n"))


@pytest.mark.parametrize("sm_count", [78, 114, 132])
def test_choices_fill_the_sms_that_there_are(sm_count):
    for m, n, k in ((1024, 2112, 7168), (512, 6144, 4096), (768, 5120, 5120)):
        config = choose(Problem(m, n, k), replace(H100, card="any", sm_count=sm_count)).config
        rows, columns = (n, m) if config.transposed else (m, n)
        tiles = -(-rows // config.tile[0]) * -(-columns // config.tile[1]) * config.split_k
        assert tiles / (-(-tiles // sm_count) * sm_count) > 0.75


def test_a_sweep_of_m_needs_few_kernels():
    configs = {choose(Problem(m, 4096, 4096), H100).config for m in range(1, 8193, 3)}
    assert len({Kernel.serving(SM90, ACCURATE, config) for config in configs}) <= 32


def test_no_choice_is_predicted_to_be_slower_than_one_for_more_rows():
    *_, table = shipped_tables("sm90")
    problems = [Problem(m, 2112, 7168, BLOCKWISE) for m in range(1, 600)]
    model = next(model for condition, model in table.models if condition.matches(problems[0]))
    formula = replace(model, correction={})
    times = [formula.times([choose(p, H100).config], p, 132)[0] for p in problems]
    assert times[0] <= times[63]
    assert all(time < 1.2 * min(times[index:]) for index, time in enumerate(times))


def test_batch_invariant_mode_holds_in_every_thread_and_outranks_tables(table_file):
    fp8gemm.load_table(table_file(rule("", "config = { tile = [64, 64], split_k = 4 }")))
    problems = [Problem(m, 256, 16384, variant) for m in (1, 300) for variant in MAIN_VARIANTS]
    splits = []

    def look():
        splits.append({choose(problem, H100).config.split_k for problem in problems})

    with fp8gemm.batch_invariant():
        with fp8gemm.batch_invariant():
            pass
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        with pytest.raises(ValueError, match="batch-invariant"):
            choose(problems[0], H100, Config((64, 64, 128), split_k=2))
    look()
    assert splits == [{1}, {4}]


@pytest.mark.parametrize(
    ("arch", "config", "family"),
    [
        ("sm90", "tile = [64, 64], family = 'native'", "persistent"),
        ("sm90", "tile = [128, 64], family = 'decoding'", "dequantizing"),
        ("sm90", "tile = [16, 8], family = 'streaming', transposed = true", "gemv"),
        ("sm90", "tile = [128, 128], family = 'collective'", "collective"),
        ("sm89", "tile = [64, 64], family = 'collective'", "mma_sync"),
        ("sm100", "tile = [64, 64], family = 'native'", "mma_sync"),
        ("sm120", "tile = [64, 64]", "mma_sync"),
    ],
)
def test_the_family_words_of_format_1_keep_their_meaning(table_file, arch, config, family):
    path = table_file(rule("", f"config = {{ {config} }}"), header=f"format = 1\narch = '{arch}'\n")
    assert read_table(path).rules[0].config.family == family


def test_networks_can_lie_in_a_file_of_their_own(tmp_path):
    table, path = read_table(SAMPLE), tmp_path / "mine.toml"
    write_table(path, table, ["only"])
    assert "bias" not in path.read_text() and read_table(path).models == table.models
    networks = tmp_path / "mine.networks.json"
    for old, new, message in (
        ('"only"', '"other"', "has no network named 'only'"),
        ('"format": 1', '"format": 2', "format is 2, and this fp8gemm reads 1"),
    ):
        networks.write_text(networks.read_text().replace(old, new))
        with pytest.raises(TableError, match=message):
            read_table(path)
    networks.unlink()
    with pytest.raises(TableError, match=r"model 1: .*mine\.networks\.json: No such file"):
        read_table(path)


@pytest.mark.parametrize(("m", "n", "k"), [(428, 5632, 10624), (1427, 2304, 8832)])
def test_rounding_m_does_not_hide_a_tile_that_just_fits(m, n, k):
    problem = Problem(m, n, k, Variant.of(accumulation="fast"))
    config = choose(problem, H100).config
    assert config.transposed and -m % config.tile[1] < 32


def test_nearby_m_share_one_evaluation_of_the_model(monkeypatch):
    asked, times = [], CostModel.times
    monkeypatch.setattr(CostModel, "times", lambda *a: asked.append(a[2].m) or times(*a))
    for m in range(1, 4097):
        choose(Problem(m, 4104, 4096), H100)
    assert len(asked) == len(set(asked)) < 4096 / 20


def test_rows_alike_are_those_with_the_same_choice(table_file):
    fp8gemm.load_table(
        table_file(rule("m = [43, 45]") + rule("m = [1030, 1100]", "config = { tile = [64, 8] }"))
    )

    def chosen(m):
        return replace(choose(Problem(m, 4096, 4096), H100).config, swizzle=0, raster="auto")

    for m in (*range(1, 70), 1025, 1030, 1100, 1101, 5000):
        alike = rows_alike(Problem(m, 4096, 4096), H100)
        assert m in alike and {coarse_m(each) for each in alike} == {coarse_m(m)}
        assert {*map(chosen, alike)} == {chosen(m)}
    assert len(alike) == 64


@given(sizes)
def test_m_is_rounded_up_by_little(m):
    assert m <= coarse_m(m) < min(m + 64, 2 * m) and coarse_m(coarse_m(m)) == coarse_m(m)


def test_explain_says_what_was_passed_over_and_gives_a_config_for_a_rule(table_file):
    fp8gemm.load_table(table_file("card = 'A10'\n" + rule(""), "card.toml"))
    fp8gemm.load_table(table_file(rule("", "config = { tile = [128, 256] }"), "large.toml"))
    fp8gemm.load_table(table_file(rule("m = 1"), "one.toml"))
    choice = fp8gemm.explain(numpy.int64(300), 4096, 4096, arch="sm90", sm_count=numpy.int32(100))
    text = str(choice)
    assert "card.toml: it is for the card A10" in text and "one.toml: nothing in it" in text
    assert re.search(r"rule 1 of \S*large.toml: the tile needs about \d+ registers", text)
    times = [float(time) for time in re.findall(r"predicted +(\S+) us", text)]
    assert len(times) == 5 and times == sorted(times)
    fp8gemm.load_table(table_file(rule("", text.partition("for a rule: ")[2]), "pasted.toml"))
    pasted = fp8gemm.explain(300, 4096, 4096, arch="sm90", sm_count=100)
    assert (pasted.rule, pasted.config) == (1, choice.config)


def test_the_search_for_unreachable_rules_takes_linear_work(table_file, monkeypatch):
    draw, steps, without = random.Random(0), [], reachability._without
    monkeypatch.setattr(reachability, "_without", lambda *a: steps.append(0) or without(*a))

    def overlapping(index):  # Its first M is its own, so that it can match.
        n, k = (sorted(draw.sample(range(1, 9999), 2)) for _ in "nk")
        return rule(f"m = [{2000 - index}, {2001 + draw.randrange(999)}]\nn = {n}\nk = {k}")

    assert len(read_table(table_file("".join(map(overlapping, range(2000))))).rules) == 2000
    assert 0 < len(steps) < 50 * 2000


def test_text_whose_reading_could_take_its_square(table_file):
    assert read_table(table_file("\r" * 10**6 + rule(""))).rules
    with pytest.raises(TableError, match="nested too deeply"):
        read_table(table_file("a." * 10**5 + "a = 1"))


def test_a_split_has_to_fit_however_short_k_is():
    """With seven K blocks, eight splits become seven, and then a block owns two warps' sums."""
    assert "do not fit" in SM90.why_illegal(Config((128, 192, 128), split_k=8), ACCURATE)
