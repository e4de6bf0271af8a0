"""`attncc compile -o DIR` and `attncc.load`."""

import hashlib
import json
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.common import arch_of, assert_close, nans, randn
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc import abi
from attncc.cli.main import main
from attncc.runtime import cuda

FORMAT_1 = Path(__file__).with_name("bundle_format_1")
SIGNATURE = (
    "(x_desc: bfloat16 tensor of rank 2, (SHAPE[0]=64, SHAPE[1]=64), "
    "(pointers[0]: bfloat16 tensor, pointers[1]: float32 tensor), "
    "gain: float32, stride: int32 multiple of 16, rows: int32, unused=None)"
)


def arguments(device="cpu", **changes):
    x, w, y = randn(200, 64, device=device), randn(64, 64, device=device), nans(200, 64, device=device).float()
    return dict(x_desc=x, pointers=(w, y), gain=0.25, stride=64, rows=200) | changes


def assert_multiplies(bundle):
    given = arguments("cuda")
    bundle[(4,)](**given)
    assert_close(given["pointers"][1], given["x_desc"].double() @ given["pointers"][0].double() / 4, ulps=8)


def write(folder, arch):
    assert main(["compile", str(FORMAT_1 / "product.py"), "--length", "100", "--arch", arch, "-o", str(folder)]) == 0


def test_a_new_bundle_says_what_it_was_specialised_for(tmp_path, capsys):
    write(tmp_path, "sm100")
    bundle = attncc.load(tmp_path)
    assert (bundle.arch, bundle.signature) == ("sm100", SIGNATURE)
    assert SIGNATURE in capsys.readouterr().out


def test_a_constexpr_tuple_does_not_shift_later_arguments(device):
    from .bundle_format_1.product import kernel

    x, (w, y), *rest = arguments(device).values()
    kernel[(4,)](TensorDescriptor.from_tensor(x, [64, 64]), (64, 64), (w, y), *rest, None)
    assert_close(y, x.double() @ w.double() / 4, ulps=8)


def test_format_1_gives_the_parameters_that_its_cubin_expects(monkeypatch):
    maps = []
    monkeypatch.setattr(cuda, "encode_tensor_map", lambda form, *rest: maps.append((form.box, *rest)) or bytes(128))
    bundle, given, queue = attncc.load(FORMAT_1), arguments(), torch.zeros(1)
    assert (bundle.arch, bundle.signature) == ("sm90", SIGNATURE)
    values = bundle._launcher.parameters.evaluate(bundle._bind((), given), (4, 1, 1), queue)
    x, (w, y) = given["x_desc"], given["pointers"]
    described = {rows: bytes(128) + struct.pack("<4q", rows, 64, 64, 1) for rows in (200, 64)}
    assert values == (described[200], y.data_ptr(), 0.25, 64, 200, described[64], 4, 1, 1, queue.data_ptr())
    assert maps == [((64, 64), t.data_ptr(), tuple(t.shape), (64, 1), "zero", True) for t in (x, w)]


@pytest.mark.gpu
def test_a_new_bundle_and_one_of_format_1_run(tmp_path):
    write(tmp_path, arch_of("cuda"))
    assert_multiplies(attncc.load(tmp_path))
    if arch_of("cuda") == "sm90":
        assert_multiplies(attncc.load(FORMAT_1))


@pytest.mark.gpu
def test_a_bundle_for_another_chip_is_refused_on_the_gpu(tmp_path):
    write(tmp_path, "sm100" if arch_of("cuda") == "sm90" else "sm90")
    with pytest.raises(attncc.BundleError, match=f"is an {arch_of('cuda')} GPU"):
        assert_multiplies(attncc.load(tmp_path))


def test_a_bundle_for_another_chip(monkeypatch):
    monkeypatch.setattr(cuda, "device", lambda index: cuda.Device("NVIDIA B200", 100, 148, None))
    with pytest.raises(attncc.BundleError, match=r"(?s)is for sm90, and NVIDIA B200 is an sm100 GPU.*--arch"):
        attncc.load(FORMAT_1)._gpu(torch.device("cuda", 0))


ALONE = """
import sys, torch, attncc
bundle, device = attncc.load(sys.argv[1]), sys.argv[2]
x, y = torch.eye(64, dtype=torch.bfloat16, device=device), torch.zeros(64, 64, device=device)
try:
    bundle[(1,)](x, (64, 64), (x, y), 3, 64, 64)
    print("trace", y.trace().item())
except attncc.LaunchError as error:
    print(error)
assert not {"triton", "xdsl"} & sys.modules.keys()
"""


def test_loading_and_launching_import_neither_triton_nor_xdsl(device, tmp_path):
    if device == "cuda":
        write(tmp_path, arch_of(device))
    command = [sys.executable, "-c", ALONE, tmp_path if device == "cuda" else FORMAT_1, device]
    assert ("trace 192" if device == "cuda" else "only on an sm90 GPU") in subprocess.check_output(command, text=True)


X, W, Y = randn(200, 64), randn(64, 64), nans(201, 64).float()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(x_desc=X.half()), "`x_desc` to be bfloat16, but it is float16"),
        (dict(x_desc=X[None]), r"`x_desc` to be of rank 2, but it is of shape \[1, 200, 64\]"),
        (dict(x_desc=X.T), "last stride of `x_desc` is 64"),
        (dict(x_desc=TensorDescriptor.from_tensor(X, [32, 64])), r"boxes of \[64, 64\], but it is in boxes of \[32"),
        (dict(x_desc=3), "`x_desc` to be a tensor, but it is of type int"),
        (dict(x_desc=X.to("meta")), "`x_desc` on meta"),
        (dict(pointers=(W, Y.flatten()[1:])), r"`pointers\[1\]` to be aligned to 16 bytes, but it is 4 bytes past"),
        (dict(pointers=(W,)), "`pointers` to be a tuple of 2, but it is a tuple of 1"),
        (dict(pointers=(Y.view(torch.bfloat16), Y)), r"`pointers\[0\]`, `pointers\[1\]` share memory"),
        (dict(SHAPE=(64, 128)), r"`SHAPE\[1\]` to be 64, but it is 128"),
        (dict(unused=Y), "`unused` to be None, but it is a tensor"),
        (dict(stride=72), "`stride` to be a multiple of 16, but it is 72"),
        (dict(rows=2**31), "`rows` to be within the range of int32"),
        (dict(rows=200.0), "`rows` to be a number of type int32, but it is of type float"),
        (dict(gain=...), "missing the argument `gain`"),
        (dict(num_warps=4), "`num_warps` is given twice, or is no parameter"),
    ],
)
def test_arguments_are_checked_against_the_specialisation(changes, message):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.load(FORMAT_1)[(4,)](**arguments(**changes))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "copy")


def rewrite(folder, change):
    """Change the manifest, and give it the right checksum."""
    fields = json.loads((path := folder / "product.bundle.json").read_text())
    change(fields)
    canonical = json.dumps(fields["kernel"], sort_keys=True, separators=(",", ":"))
    fields["sha256"]["kernel"] = hashlib.sha256(canonical.encode()).hexdigest()
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("product.cubin", lambda data: data[:-1], "product.cubin does not match its checksum"),
        ("product.cubin", None, "product.cubin: No such file"),
        ("product.bundle.json", lambda data: data[:500], "not valid JSON"),
        ("product.bundle.json", lambda data: b"", "not valid JSON"),
        ("product.bundle.json", lambda data: b"[1]", "does not say which format"),
        ("product.bundle.json", lambda data: b"\xff" + data, "damaged"),
        ("product.bundle.json", lambda data: data.replace(b"int32", b"int64"), "json does not match its checksum"),
        ("product.bundle.json", lambda data: b'{"format": 3}', "has format 3, and this attncc reads up to format 2"),
        ("product.bundle.json", None, r"has no file \*.bundle.json"),
    ],
)
def test_a_damaged_bundle(name, spoil, message, copy):
    path = copy / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(attncc.BundleError, match=message):
        attncc.load(copy)


def test_a_manifest_survives_a_change_of_line_ends(copy):
    path = copy / "product.bundle.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert attncc.load(copy).signature == SIGNATURE


CODE = "float(print('ran') or 0)"


@pytest.mark.parametrize(
    "fields",
    [
        dict(kind=CODE),
        dict(source=["arg", CODE]),
        dict(source=["constant", CODE]),
        dict(source=[CODE, ["grid", 0], ["grid", 1]]),
        dict(source=["describe", 0, [], [], CODE]),
        dict(source=["arg", 99]),
        dict(source=["grid", 3]),
        dict(source=CODE),
        dict(kind=None),
        dict(other=1),
    ],
    ids=str,
)
def test_a_manifest_is_only_data(fields, copy):
    rewrite(copy, lambda manifest: manifest["kernel"]["binary"]["parameters"][2].update(fields))
    with pytest.raises(attncc.BundleError, match="is damaged"):
        attncc.load(copy)


@pytest.mark.parametrize("limit", [["abs", CODE], ["abs", ["arg", 99]], CODE], ids=str)
def test_its_limits_are_only_data(limit, copy):
    rewrite(copy, lambda manifest: manifest["kernel"]["binary"].update(limits=[limit]))
    with pytest.raises(attncc.BundleError, match="is damaged"):
        attncc.load(copy)


def test_format_1_describes_a_base_that_varies_by_the_end_of_its_storage():
    granules = abi.evaluator([abi.expression(("granules", 0))])
    assert granules([torch.zeros(100, dtype=torch.bfloat16)[16:20]], (1, 1, 1), None) == (11,)


def test_a_folder_with_several_bundles_or_none(copy):
    for suffix in (".cubin", ".bundle.json"):
        shutil.copy(copy / f"product{suffix}", copy / f"other{suffix}")
    assert attncc.load(str(copy), "other").arch == "sm90"
    for where, message in (
        ((copy,), r"(?s)several bundles.*'other', 'product'"),
        ((copy, "third"), "no bundle named 'third'"),
        ((copy / "absent",), "No such file"),
    ):
        with pytest.raises(attncc.BundleError, match=message):
            attncc.load(*where)
