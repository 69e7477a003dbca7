import msgspec
from report_chunks import (
    HOSTILE,
    MS,
    batches,
    chunk,
    findings,
    paragraphs,
    reads,
    rows,
    samples,
    writes,
)

from framelane.profile.records import Function, PcCount, Stall
from framelane.profile.report import summarize


def stalled_pipeline(**of_reader):
    frames = writes(1, every=31.25, wait=15)
    return [
        chunk(1, published=frames, stalls=[Stall("cam", "detector", 2, 472 * MS)]),
        chunk(2, taken=reads(2, "detector", frames, work=31), **of_reader),
        chunk(3, taken=reads(3, "logger", frames, work=1)),
    ]


def test_a_stalling_reader_is_the_finding_and_an_idle_one_is_none():
    assert findings(*stalled_pipeline()) == [
        "reader detector holds each frame 31 ms and stalls cam 48% of the time"
    ]


def test_a_function_inside_a_slow_reader_explains_it_and_is_not_listed_again():
    stacks = samples(2, {"main detect score": (90, 0), "main detect": (5, 0), "main": (0, 5)})
    [finding] = findings(*stalled_pipeline(**stacks))
    assert finding.startswith("reader detector holds each frame 31 ms")
    assert finding.endswith("; 90% of its time is in score (pipeline.py:7), running")


def test_causes_are_ranked_by_their_cost():
    for running, place in (80, 0), (30, 1):
        bystander = chunk(9, **samples(9, {"main spin": (running, 0)}))
        found = findings(*stalled_pipeline(), bystander)
        assert len(found) == 2
        assert found[place] == f"function spin (pipeline.py:7) uses {running}% of a CPU in p9 (9)"


def test_a_stage_that_passes_a_stall_on_ranks_below_its_cause():
    frames = writes(1, every=40, wait=39)
    boxes = writes(2, "boxes", every=40, wait=35, first=40, epoch=5)
    first, second = findings(
        chunk(1, published=frames, stalls=[Stall("cam", "middle", 2, 975 * MS)]),
        chunk(
            2,
            taken=reads(2, "middle", frames, work=39),
            published=boxes,
            stalls=[Stall("boxes", "last", 3, 875 * MS)],
        ),
        chunk(3, taken=reads(3, "last", boxes, work=39)),
    )
    assert first.startswith("reader last holds each frame 39 ms and stalls boxes")
    assert second.startswith("reader middle")
    assert second.endswith("mostly because it waits for another lane")


def test_a_reader_that_has_stopped_reading_is_named():
    [finding] = findings(chunk(1, stalls=[Stall("cam", "stuck", 2, 1000 * MS)]))
    assert finding.startswith("reader stuck stalls cam 100% of the time")


def test_a_latest_reader_that_drops_most_frames():
    frames = writes(1, every=10)
    preview = chunk(2, taken=reads(2, "preview", frames[::5], work=49))
    assert findings(chunk(1, published=frames), preview) == [
        "reader preview holds each frame 49 ms and drops 80% of the frames of cam"
    ]


def test_events_that_the_profile_lost_are_neither_drops_nor_work():
    taken = reads(2, "logger", writes(1, every=10), work=1)
    lossy = chunk(2, taken=taken[:10] + taken[-10:], lost={"lanes": 80})
    assert findings(lossy)[0].startswith("Nothing is wrong")
    assert rows("Readers", lossy)[0].startswith("cam logger 20 0% 20 us 20 us 1.0 ms")
    assert "Lost 80 lane events" in summarize([lossy])


def test_a_busy_writer_is_slow_and_a_paced_one_is_not():
    frames = writes(1, every=20)
    reader = chunk(2, taken=reads(2, "logger", frames, work=1))
    busy = chunk(1, published=frames, **samples(1, {"main render": (100, 0)}))
    [finding] = findings(busy, reader)
    assert finding.startswith("the writer of cam takes 20 ms to make each frame")
    assert "in render (pipeline.py:7)" in finding
    paced = chunk(1, published=frames, **samples(1, {"main": (2, 98)}))
    assert findings(paced, reader) == [
        "Nothing is wrong: no writer or reader holds up a lane, no Python function is hot."
    ]


def test_a_server_is_a_finding_only_when_it_falls_behind():
    behind = chunk(1, batches=batches(1, every=10, queue=12, compute=9))
    assert findings(behind) == [
        "server embed queues each call 12 ms, computes for 9.0 ms and is busy 94% of the time"
    ]
    assert rows("Servers", behind) == ["embed 200 2.0 12 ms 200 us 9.0 ms 300 us 94% p1 (1)"]
    at_ease = chunk(1, batches=batches(1, every=10, queue=0.1, compute=1))
    assert findings(at_ease) == ["Nothing is wrong: no server falls behind."]


def test_functions_count_running_samples_and_recursion_once():
    stacks = {"main walk walk": (60, 0), "main walk leaf": (20, 0), "main sleep": (0, 20)}
    sampler = chunk(2, **samples(2, {"drain": (100, 0)}, "/lib/framelane/profile/sampler.py"))
    assert rows("Python functions", chunk(1, **samples(1, stacks)), sampler) == [
        "75.0% 100.0% 600 ms walk (pipeline.py:7) p1 (1)",
        "25.0% 25.0% 200 ms leaf (pipeline.py:7) p1 (1)",
    ]


def test_gpu_samples_add_up_by_kernel_line_instruction_and_reason():
    gpu = chunk(
        1,
        pcs=[
            PcCount("gather", 0x40, "", "/src/k.cu", 9, "long_scoreboard", 30),
            PcCount("gather", 0x50, "", "/src/k.cu", 9, "selected", 45),
            PcCount("gemm", 0x10, "", "", None, "math_pipe_throttle", 25),
        ],
    )
    assert findings(gpu) == [
        "kernel gather has 75% of the GPU's samples, 40% of them stalled on long_scoreboard"
    ]
    assert rows("Kernels", gpu)[1] == "25.0% 25 math_pipe_throttle 100% gemm"
    assert rows("Source lines", gpu) == ["75.0% 75 long_scoreboard 40% /src/k.cu:9"]
    assert rows("Instructions", gpu)[0] == "45.0% 45 - gather+0x50 at k.cu:9"
    assert rows("Stall reasons", gpu)[1] == "30.0% 30 long_scoreboard"


def test_the_sum_of_cold_instructions_counts_for_its_kernel_but_is_no_instruction():
    pcs = [PcCount("gemm", None, "", "", None, "", 80), PcCount("gemm", 16, "", "", None, "", 20)]
    assert rows("Kernels", chunk(1, pcs=pcs)) == ["100.0% 100 gemm"]
    assert rows("Instructions", chunk(1, pcs=pcs)) == ["20.0% 20 gemm+0x10"]


def test_a_kernel_ranks_by_what_its_process_costs():
    pcs = [PcCount("gemm", 0, "", "", None, "selected", 10)]
    busy = chunk(5, pcs=pcs, batches=batches(5, every=10, queue=12, compute=9))
    for process, order in (busy, "server kernel reader"), (chunk(5, pcs=pcs), "reader kernel"):
        found = findings(*stalled_pipeline(), process)
        assert [finding.split()[0] for finding in found] == order.split()


def test_the_notes_say_how_far_to_trust_the_rest():
    unavailable = {"gpu": "No NVIDIA driver."}
    slow = chunk(2, ticks=40, unavailable=unavailable, lost={"python": 3})
    assert paragraphs(chunk(1, ticks=100, unavailable=unavailable), slow)[-1] == [
        "Profiled 2 processes for 1.0 s.",
        "Sampled Python 70 times a second, of 100 asked for; least often in p2 (2): 40.",
        "Lost 3 Python samples to full buffers, so the counts above are too low.",
        "The gpu method did not run in 2 processes: No NVIDIA driver.",
    ]


def test_times_from_a_process_whose_gpu_was_sampled_come_with_a_caution():
    pcs = [PcCount("gemm", 0, "", "", None, "selected", 10)]
    served = batches(1, every=10, queue=1, compute=1)
    assert "without --gpu" in summarize([chunk(1, batches=served), chunk(1, 1, pcs=pcs)])
    assert "without --gpu" in summarize([chunk(1, published=writes(1, every=10), pcs=pcs)])
    assert "without --gpu" not in summarize([chunk(1, batches=served), chunk(2, pcs=pcs)])


def test_an_empty_profile_is_not_called_healthy():
    assert findings() == findings(chunk(1))
    assert findings()[0].startswith("Nothing was recorded")


def test_no_name_can_act_on_the_terminal():
    frames = writes(1, HOSTILE, every=100)
    hostile = chunk(
        1,
        process=HOSTILE,
        published=frames,
        taken=reads(1, HOSTILE, frames, work=1),
        stalls=[Stall(HOSTILE, HOSTILE, 1, 500 * MS)],
        batches=batches(1, HOSTILE, every=100, queue=1, compute=1),
        pcs=[PcCount(HOSTILE, 0, HOSTILE, HOSTILE, 1, HOSTILE, 1)],
        unavailable={"gpu": HOSTILE},
        **samples(1, {"f": (100, 0)}),
    )
    text = summarize([msgspec.structs.replace(hostile, functions=[Function(HOSTILE, HOSTILE, 1)])])
    assert text.replace("\n", "").isprintable()
    assert "\n[bold]" not in text
    assert r"\x1b]0;x\x07\u202e\n[bold]" in text.splitlines()[0]


def test_a_name_keeps_its_wide_and_unbreakable_spaces():
    name = "front\u3000door\u00a01"
    assert name in summarize([chunk(1, published=writes(1, name, every=100))])
