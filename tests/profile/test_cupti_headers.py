"""Our copies of NVIDIA's declarations, against its real headers. No GPU is needed."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from framelane.profile.cupti import abi, driver

CALLBACK_SOURCE = Path(__file__).resolve().parents[2] / "native/profile/cupti.cpp"


@pytest.fixture
def header_values(tmp_path):
    """Evaluates C++ expressions beside the headers in NVIDIA's wheels."""
    folders = getattr(pytest.importorskip("nvidia", reason="needs NVIDIA's wheels"), "__path__", ())
    includes = [include for folder in folders for include in Path(folder).glob("*/include")]
    for needed in ("cupti_pcsampling.h", "cuda.h", "crt/host_defines.h"):
        if not any((include / needed).exists() for include in includes):
            pytest.skip(f"needs {needed} from NVIDIA's wheels")
    if not shutil.which("g++"):
        pytest.skip("needs g++")

    def evaluate(expressions, *sources):
        headers = ["cstdio", "cupti_pcsampling.h", "cupti_callbacks.h", *sources]
        text = "".join(f'#include "{header}"\n' for header in headers)
        text += "int main() {\n"
        text += "".join(f'printf("%zu\\n", size_t({e}));\n' for e in expressions)
        (tmp_path / "values.cpp").write_text(text + "}\n")
        flags = [f"-I{include}" for include in (*includes, CALLBACK_SOURCE.parents[1])]
        subprocess.run(["g++", "-std=c++17", *flags, "values.cpp"], cwd=tmp_path, check=True)
        return [int(value) for value in subprocess.check_output([tmp_path / "a.out"]).split()]

    return evaluate


def members(kind, path="", start=0):
    """The name, offset and size of each field, and of the fields inside it."""
    for base in kind.__mro__:
        for name, field_kind in vars(base).get("_fields_", ()):
            offset = start + getattr(kind, name).offset
            yield path + name, offset, ctypes.sizeof(field_kind)
            yield from members(field_kind, f"{path}{name}.", offset)


def test_every_struct_has_the_layout_of_the_header(header_values):
    structs = {
        f"CUpti_{name}": kind
        for name, kind in vars(abi).items()
        if name.startswith(("PCSampling", "Get"))
    }
    assert len(structs) == 12
    ours = {}
    for name, kind in structs.items():
        ours[f"sizeof({name})"] = ctypes.sizeof(kind)
        if name.endswith("Params"):
            ours[f"{name}Size"] = kind().size
        for member, offset, size in members(kind):
            ours[f"offsetof({name}, {member})"] = offset
            ours[f"sizeof({name}::{member})"] = size
    assert ours == dict(zip(ours, header_values(ours), strict=True))


def test_every_constant_has_the_value_of_the_header(header_values):
    ours = {f"CUPTI_ERROR_{error.name}": error.value for error in abi.Error}
    for attribute in abi.Attribute:
        ours[f"CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_{attribute.name}"] = attribute.value
    for prefix, module in (("CUPTI_", abi), ("CU_", driver)):
        for name, value in vars(module).items():
            if isinstance(value, int) and not name.startswith("OLDEST_"):
                ours[prefix + name] = value
    assert ours == dict(zip(ours, header_values(ours), strict=True))


def test_the_native_callback_reads_what_the_header_declares(header_values):
    same = {
        "kDriverDomain": "CUPTI_CB_DOMAIN_DRIVER_API",
        "kResourceDomain": "CUPTI_CB_DOMAIN_RESOURCE",
        "kStateDomain": "CUPTI_CB_DOMAIN_STATE",
        "kEnter": "CUPTI_API_ENTER",
    }
    same = {f"framelane::cupti::{ours}": theirs for ours, theirs in same.items()}
    for ours, field, theirs, their_field in [
        ("CallData", "site", "CUpti_CallbackData", "callbackSite"),
        ("CallData", "name", "CUpti_CallbackData", "functionName"),
        ("CallData", "result", "CUpti_CallbackData", "functionReturnValue"),
        ("ModuleData", "id", "CUpti_ModuleResourceData", "moduleId"),
        ("ModuleData", "size", "CUpti_ModuleResourceData", "cubinSize"),
        ("ModuleData", "cubin", "CUpti_ModuleResourceData", "pCubin"),
        ("ResourceData", "module", "CUpti_ResourceData", "resourceDescriptor"),
        ("StateData", "result", "CUpti_StateData", "notification.result"),
    ]:
        same[f"offsetof(framelane::cupti::{ours}, {field})"] = f"offsetof({theirs}, {their_field})"
        same[f"sizeof(framelane::cupti::{ours}::{field})"] = f"sizeof({theirs}::{their_field})"
    values = header_values([*same, *same.values()], CALLBACK_SOURCE)
    assert values[: len(same)] == values[len(same) :]
