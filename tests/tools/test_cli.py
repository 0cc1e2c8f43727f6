"""The command line."""

import json
import re
import sys

import pytest
import torch
from cases import FAST, shipped_table_name
from model_cases import tiny
from rich.console import Console

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import Problem
from fp8gemm._core.runtime.shape_log import build_command
from fp8gemm._core.shape_list import read_shapes
from fp8gemm._tools import cli as _cli
from fp8gemm._tools.bench import report
from fp8gemm._tools.bench.measure import Result
from fp8gemm._tools.cli import measuring, tables

SMALL_KERNELS = ["sm90_quantize", "sm90_norm", "sm90_training", "sm90_unpack", "sm90_experts"]


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, fails=False):
        monkeypatch.setattr(sys, "argv", ["fp8gemm", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        assert bool(stop.value.code) == fails, stop.value.code
        return capsys.readouterr().out + (str(stop.value.code) if fails else "")

    return run


@pytest.fixture
def built(monkeypatch):
    names = []
    monkeypatch.setattr(
        tables, "build_all", lambda kernels, jobs: names.extend(k.name for k in kernels)
    )
    return names


def test_demo(command):
    output = command("demo")
    assert output.count("quantised operands: 0.17%") == 2
    assert ("speed: fp8gemm" if torch.cuda.is_available() else "There is no GPU") in output


def test_doctor_says_what_to_do(command, monkeypatch):
    output = command("doctor")
    assert "CUTLASS:  4.2.0" in output and "this hardware" not in output
    monkeypatch.setenv("FP8GEMM_NVCC", "/nowhere/nvcc")
    assert "PROBLEM: nvcc was not found. Install" in command("doctor", fails=True)


def test_explain(command):
    output = command("explain", 16, 520, 4096, "--arch", "SM90", "--recipe", "blockwise")
    assert "16x520x4096 (blockwise 1x128-128x128" in output
    assert f"{shipped_table_name()} (measured on" in output
    assert "arch is 'sm80'" in command("explain", 1, 2, 3, "--arch", "sm80", fails=True)


def test_table_check(command, table_file):
    assert "ok. Rules: 0" in command("table", "check", table_file(""))
    assert "rule 1: it has no config" in command(
        "table", "check", table_file("[[rule]]"), fails=True
    )


def test_table_check_reports_on_every_file(command, table_file):
    files = [table_file(body, f"{i}.toml") for i, body in enumerate(("[[rule]]", "", "x = 1"))]
    output = command("table", "check", *files, fails=True)
    assert all(text in output for text in ("0.toml: rule 1", "1.toml: ok", "2.toml: the table"))


def test_text_from_a_table_cannot_steer_the_terminal(command, table_file):
    output = command("table", "check", table_file('measured_on = "\\u001b[2J"'))
    assert "\x1b" not in output and r"\x1b[2J" in output


def test_version(command):
    assert command("--version") == f"fp8gemm {fp8gemm.__version__}\n"


def test_every_command_takes_shapes_in_the_same_ways(command, monkeypatch, tmp_path):
    config = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 1}
    config |= {"intermediate_size": 96, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "shapes.csv").write_text("m,n,k\n4,5,6")
    words = ["1x2x3", "2x2x3", "3x2x3", "2x7x8x9", "--shapes", tmp_path / "shapes.csv"]
    words += [
        "--model",
        tmp_path,
        "--tokens",
        "11",
        "--accumulation",
        "fast",
        "--recipe",
        "rowwise",
    ]
    rows = [line.split()[0] for line in command("explain", *words).splitlines()]
    assert rows[:5] == [*words[:4], "4x5x6"] and "11x64x96" in rows

    def stop(problems, *_):
        raise ValueError([(p[0] if isinstance(p, tuple) else p).shape for p in problems])

    monkeypatch.setattr(measuring, "run", stop)
    monkeypatch.setattr(measuring.measure, "measure", stop)
    monkeypatch.setattr(measuring, "current_target", str)
    for start in (["tune", "-o", tmp_path / "out.toml"], ["bench"]):
        assert str(rows) in command(*start, *words, fails=True)
    chosen, choose = [], tables.dispatch.choose
    monkeypatch.setattr(tables, "build_all", lambda kernels, jobs: 0)
    monkeypatch.setattr(
        tables.dispatch, "choose", lambda *a: chosen.append(a[0].shape) or choose(*a)
    )
    command("build", *words)
    assert {*chosen} == {*rows}


def test_labels_stay_text(tmp_path, capsys):
    labels = ["=1+1", "decode [small]", "[/mlp]", "$x^$", "-a", "'@b"]
    times = {"fp8gemm": 1.0, "fp8gemm_plain": 1.0, "torch": 2.0}
    results = [Result(Problem(1, 8, 8), x, Config((64, 64, 128)), 1.0, times, {}) for x in labels]
    Console(width=200).print(report.band_table(results, "a card"))
    shown = capsys.readouterr().out
    assert all(label in shown for label in labels)
    report.plot(results, "a card", tmp_path / "out.png")
    report.write_csv(results, tmp_path / "out.csv")
    assert not re.search(r'^"?[=+@-]', (tmp_path / "out.csv").read_text(), re.MULTILINE)
    assert [shape.band for shape in read_shapes(tmp_path / "out.csv")] == labels


def test_build_takes_exactly_what_a_log_names(command, built, tmp_path):
    (tmp_path / "log.csv").write_text(
        "m,n,k,recipe,accumulation,a_dtype,out_dtype\n4,64,64,rowwise,fast,e5m2,fp32"
    )
    command("build", "--arch", "sm90", "--shapes", tmp_path / "log.csv")
    assert "fast_e5m2_e4m3_fp32" in built[0] and built[1:] == SMALL_KERNELS


def test_build_covers_the_tables(command, built):
    command("build", "--arch", "sm90")
    assert all(
        any(f"{kind}_e4m3_e4m3_bf16" in name for name in built)
        for kind in ("fast", "accurate", "128x128")
    )


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "nemotron_h"])
def test_a_wheel_holds_all_that_a_converted_model_runs(command, built, emulator, kind, recipe):
    command("build", "--arch", "sm90", "--grouping", "none,m", "--layers")  # As setup.py does.
    model = fp8gemm.nn.convert(tiny(kind), recipe)
    with torch.no_grad():
        for tokens in (1, 40, 600):
            model(torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
    assert emulator.kernels and {unit.name for unit in emulator.kernels} <= set(built)


def test_the_command_that_a_missing_kernel_suggests_builds_one_product(command, built):
    command(*build_command(Problem(5, 64, 64, FAST, groups=2), named_target("sm90")).split()[1:])
    assert built[1:] == SMALL_KERNELS


def test_reports_compare_with_the_fastest_peer(tmp_path):
    def result(m, ours, **peers):
        times = {"fp8gemm": ours, "fp8gemm_plain": 2 * ours, **peers}
        return Result(
            Problem(m, 64, 64), "decode", Config((64, 64, 128)), 1.0, times, {"deepgemm": "refused"}
        )

    results = [result(1, 2.0, torch=16.0, mslk=9.0), result(2, 4.0, torch=2.0)]
    cells = {
        column.header: next(column.cells) for column in report.band_table(results, "a card").columns
    }
    assert (cells["fp8gemm"], cells["worst"], cells["no dep. launch"]) == (
        "1.500",
        "0.500",
        "0.750",
    )
    report.write_csv(results, tmp_path / "out.csv")
    assert [shape.m for shape in read_shapes(tmp_path / "out.csv")] == [1, 2]
    report.plot(results, "a card", tmp_path / "out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_bench(command, tmp_path):
    output = command(
        "bench", "--shape", "16x4096x4096", "--recipe", "rowwise", "--csv", tmp_path / "out.csv"
    )
    assert "rowwise fast" in output and "Host time per eager call: fp8gemm" in output
    assert len(read_shapes(tmp_path / "out.csv")) == 2
