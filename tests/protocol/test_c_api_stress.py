"""The whole core under sanitizers, through the C API and over the real transports."""

import pytest
from toolchain import C_API, CORE, DEADLINE_S, SANITIZERS, Program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * DEADLINE_S)]


@pytest.fixture(scope="module", params=SANITIZERS)
def stress(request, tmp_path_factory):
    units = [["c_api_stress.cpp"], C_API, *CORE]
    return Program(tmp_path_factory, units, SANITIZERS[request.param], ["-Wl,--wrap=mmap"])


@pytest.fixture(params=["socket", "ivshmem"])
def address(request, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_DIR", str(tmp_path))
    if request.param == "socket":
        return "lane"
    with (tmp_path / "region").open("wb") as region:
        region.truncate(64 << 20)
    return f"ivshmem:{region.name}"


@pytest.mark.parametrize("scenario", ["share_ends", "come_and_go", "restart", "wait_and_interrupt"])
def test_threads_get_whole_frames_with_no_race_or_leak(stress, address, scenario):
    stress.check(scenario, address)


@pytest.mark.parametrize("address", ["socket"], indirect=True)
@pytest.mark.parametrize("scenario", ["split_work", "collect"])
def test_shares_and_collectors_lose_no_frame_and_have_no_race_or_leak(stress, address, scenario):
    stress.check(scenario, address)
