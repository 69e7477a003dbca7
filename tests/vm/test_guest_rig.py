"""The guest that the other tests boot."""

import pytest
from support.guest import Guest, skip_without_guest

import framelane as fl

pytestmark = pytest.mark.slow

LIST_PCI_DEVICES = """
import sys
from pathlib import Path

import framelane

print(framelane.__version__)
wanted = input()
for device in Path("/sys/bus/pci/devices").iterdir():
    if ":".join((device / name).read_text()[2:6] for name in ("vendor", "device")) == wanted:
        print((device / "resource2").stat().st_size)
sys.exit(int(sys.argv[1]))
"""


def test_a_guest_imports_framelane_and_finds_its_ivshmem_device(tmp_path):
    skip_without_guest()
    with Guest(LIST_PCI_DEVICES, 7, backing_file=tmp_path / "bar", size=4 << 20) as guest:
        assert guest.read_line() == fl.__version__
        guest.send_line("1af4:1110")
        assert list(guest.lines()) == [str(4 << 20)]
        assert guest.wait() == 7
