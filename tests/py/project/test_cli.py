import json
import re

import pytest
from support.common import ROOT
from xdsl.parser import Parser

from attncc.cli.main import main
from attncc.dialects import make_context

CAUSAL, MATMUL = (str(ROOT / "examples" / name) for name in ("causal.py", "matmul.py"))
BLOCKS = ["--const", "BLOCK_M=128", "--const", "BLOCK_N=128", "--const", "BLOCK_K=64"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bare_arguments(*shapes):
    boxes = {"a_desc": "128,64", "b_desc": "64,128", "c_desc": "128,128"}
    return [
        f"--arg={name}=tensordesc<fp16[{box}]>{shape}" for (name, box), shape in zip(boxes.items(), shapes, strict=True)
    ]


def test_compile_writes_ptx_and_cubin_and_reports(tmp_path, capsys):
    assert main(["compile", CAUSAL, "--arch", "sm90"]) == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"causal.ptx", "causal.cubin", "causal.bundle.json"}
    report = capsys.readouterr().out
    for pattern in (
        r"consumer1 +4 +240",
        r"producer +1 +24",
        r"k +128x128xbf16 +2",
        r"shared memory: \d+",
        "spills: 0",
    ):
        assert re.search(pattern, report)


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("ttir", "tt.dot"),
        ("import", "tile.dot"),
        ("assign-roles", "pipe.put_box"),
        ("gluon", "warp_specialize"),
        ("sass", "HGMMA"),
    ],
)
def test_emit(stage, text, capsys):
    assert main(["compile", MATMUL, "--emit", stage, "-o", "-"]) == 0
    assert text in capsys.readouterr().out


def test_emitted_ir_can_be_read_back(capsys):
    assert main(["compile", MATMUL, "--emit", "insert-barriers", "-o", "-"]) == 0
    Parser(make_context(), capsys.readouterr().out).parse_module().verify()


def test_run_says_where(device, capsys):
    assert main(["run", CAUSAL, "--device", device, "--length", "200"]) == 0
    assert ("in the simulator" if device == "cpu" else "ran on NVIDIA") in capsys.readouterr().out


def test_run_fails_on_a_wrong_kernel_that_uses_tritons_decorator(tmp_path, capsys):
    source = (ROOT / "examples" / "matmul.py").read_text().replace("@attncc.jit(strict=True)", "@triton.jit")
    (tmp_path / "wrong.py").write_text(source.replace("range(0, K,", "range(BLOCK_K, K,"))
    assert main(["run", "wrong.py", "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_bare_kernel(tmp_path, device, capsys):
    assert main(["compile", f"{MATMUL}:kernel", *bare_arguments("", "", ""), "--arg", "K=i32", *BLOCKS]) == 0
    assert ".f16.f16" in (tmp_path / "out" / "matmul.ptx").read_text()
    shapes = bare_arguments("[256,192]", "[192,128]", "[256,128]")
    assert (
        main(["run", f"{MATMUL}:kernel", *shapes, "--arg", "K=192", *BLOCKS, "--grid", "1,2", "--device", device]) == 0
    )
    assert "output 2: " in capsys.readouterr().out


def test_explain(tmp_path, capsys):
    assert main(["explain", CAUSAL, "--length", "512"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"causal.py:\d+: p = tl.exp.*\n    attn-find-softmax: an online softmax", text)
    assert "attn-skip-empty-tiles: declined: " in text
    assert 60 < int(re.search(r"modelled, not measured.*\n  tensor cores busy (\d+)%", text)[1]) < 100
    assert (tmp_path / "out" / "causal.timeline.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "missing.py"], "missing.py is not a Python file"),
        (["compile", f"{CAUSAL}:other"], "has no `other`"),
        (["compile", MATMUL, "--emit", "llvm"], "no stage 'llvm'"),
        (["compile", CAUSAL, "--schedule", "stages=99"], "Schedule.stages must be one of"),
        (["compile", CAUSAL, "--schedule", "speed=11"], "a schedule has no speed"),
        (["compile", f"{MATMUL}:kernel", "--arg", "K=float"], "`K` cannot have the type 'float'"),
        (["compile", f"{MATMUL}:kernel", "--arg", "K=i32"], "missing 6 required"),
        (["run", f"{MATMUL}:kernel", "--arg", "K=8"], "needs a grid"),
    ],
)
def test_mistakes(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_writes_json(tmp_path):
    assert main(["bench", CAUSAL, "--shape", "1,4,1024", "--rounds", "1", "-o", "result.json"]) == 0
    (case,) = json.loads((tmp_path / "result.json").read_text())["cases"]
    assert {*case["results"], *case["skipped"]} == {"attncc", "triton", "cudnn", "fa3"}
    assert case["results"]["attncc"]["burst"]["ms"] > 0


def test_run_sees_an_error_in_small_rows(tmp_path, capsys):
    """Under a causal mask the late rows are far smaller than the first."""
    source = (ROOT / "examples" / "causal.py").read_text()
    spoilt = source.replace("o = acc / l[:, None]", "o = acc / l[:, None] * tl.where(rows > 400, 1.06, 1.0)[:, None]")
    assert spoilt != source
    (file := tmp_path / "spoilt.py").write_text(spoilt)
    assert main(["run", str(file), "--heads", "1", "--length", "512"]) == 1
    assert re.search(r"output 0: .*worst row \[0, 0, [45]\d\d\].*WRONG", capsys.readouterr().out)


def test_compile_backward_writes_each_kernel(tmp_path, capsys):
    stages = ["--emit", "ptx", "--emit", "differentiate", "--emit", "assign-roles"]
    assert main(["compile", str(ROOT / "examples/sigmoid.py"), "--backward", *stages, "-o", str(tmp_path)]) == 0
    kernels, scheduled = ["kernel", "kernel_exchanged", "kernel_backward"], ["kernel", "kernel_exchanged"]
    names = [*(f"{x}.ptx" for x in kernels), *(f"{x}.attn-assign-roles.mlir" for x in scheduled)]
    assert {x.name for x in tmp_path.glob("sigmoid.*")} == {f"sigmoid.{x}" for x in (*names, "attn-differentiate.mlir")}
    assert "kernel_exchanged for sm90" in capsys.readouterr().out


def test_run_backward_judges_each_gradient(tmp_path, device, capsys):
    source, flags = (ROOT / "examples/matmul.py").read_text(), ["--backward", "--length", "128", "--device", device]
    assert main(["run", str(ROOT / "examples/matmul.py"), *flags, "--wrt", "b"]) == 0
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()[1:]] == ["gradient of b"]
    (tmp_path / "wrong.py").write_text(source.replace("acc.to(", "(acc * 1.05).to("))
    assert main(["run", str(tmp_path / "wrong.py"), *flags]) == 1
    assert capsys.readouterr().out.count("WRONG") == 2


@pytest.mark.slow
def test_explain_backward(tmp_path, capsys):
    assert main(["explain", str(ROOT / "examples/sigmoid.py"), "--backward", "--length", "256"]) == 0
    assert "attn-exchange-loops: a program holds one step's tiles" in capsys.readouterr().out
    assert (tmp_path / "out" / "sigmoid.kernel_exchanged.timeline.png").exists()


def test_a_bare_kernels_backward_pass_can_be_compiled_but_not_judged(tmp_path, capsys):
    arguments = [f"{ROOT}/examples/matmul.py:kernel", *bare_arguments("", "", ""), "--arg=K=i32", *BLOCKS, "--backward"]
    assert main(["compile", *arguments, "--emit", "import", "-o", "-"]) == 0
    assert "gradient_of_a_desc" in capsys.readouterr().out
    assert main(["run", *arguments]) == 1
    assert "no reference" in capsys.readouterr().err


def test_an_unknown_input_is_named(capsys):
    assert main(["run", str(ROOT / "examples/causal.py"), "--backward", "--wrt", "q,x"]) == 1
    assert "no floating-point input named x" in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_backward(tmp_path):
    arguments = ["--backward", "--shape", "1,4,512", "--rounds", "1", "-o", str(tmp_path / "bench.json")]
    assert main(["bench", str(ROOT / "examples/causal.py"), *arguments]) == 0
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert {"attncc", "library", "forward"} <= case["results"].keys()
