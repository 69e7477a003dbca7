"""Requests and replies are nested values, batched and split leaf by leaf."""

import numpy as np
import pytest
from servers import PATIENCE_S, echo

import framelane as fl

NESTED = {"rgb": np.arange(6).reshape(2, 3), "info": ("door", 3, None, {7: [True, 0.5]})}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return ("array", value.tolist()) if isinstance(value, np.ndarray) else value


def in_one_batch(function, values, **options):
    options |= {"max_batch": len(values), "max_wait_us": 10e6}
    with fl.Server("m", function, **options), fl.Client("m") as client:
        futures = [client.submit(value) for value in values]
        return [future.exception(60) or future.result() for future in futures]


@pytest.mark.parametrize("value", [NESTED, "text", 7, 0.5, None, 1j, [], ("one",), {}], ids=repr)
def test_any_value_goes_there_and_back(value):
    with fl.Server("m", echo), fl.Client("m") as client:
        reply = client.call(value, timeout=PATIENCE_S)
        assert (type(reply), plain(reply)) == (type(value), plain(value))


def test_an_array_of_a_memory_goes_by_reference_within_a_nested_value():
    with fl.Memory.create(48) as memory, fl.Server("m", echo), fl.Client("m") as client:
        (shared := memory.array(6, "int64"))[:] = 4
        value = {"both": (shared, np.ones(2)), "name": "x"}
        assert plain(client.call(value, timeout=PATIENCE_S)) == plain(value)


def test_a_batch_stacks_arrays_and_numbers_and_lists_text(device):
    seen = []

    def function(batch):
        image, (name, gain, nothing) = batch["image"], batch["info"]
        seen.append((image.shape, name, gain.shape, nothing))
        ragged = [image[row, : row + 1] for row in range(len(name))]
        return {"scaled": image * gain[:, None], "rest": (ragged, name, None)}

    values = [{"image": np.ones(5), "info": (f"n{n}", n, None)} for n in range(3)]
    arrays = "cupy" if device == "cuda" else None
    replies = in_one_batch(function, values, device=device, arrays=arrays)
    assert seen[0] == ((3, 5), ["n0", "n1", "n2"], (3,), None)
    assert plain(replies) == [
        {"scaled": ("array", [n] * 5), "rest": (("array", [1] * (n + 1)), f"n{n}", None)}
        for n in range(3)
    ]


def test_requests_of_another_form_are_another_batch():
    seen = []

    def function(batch):
        seen.append(batch)
        return [0] * len(batch if isinstance(batch, list) else next(iter(batch.values())))

    with fl.Server("m", function, max_batch=4, max_wait_us=1e5), fl.Client("m") as client:
        list(client.map(["a", {"x": "b"}, {"y": "c"}, "d"], timeout=PATIENCE_S))
    assert all(batch in (["a", "d"], ["a"], ["d"], {"x": ["b"]}, {"y": ["c"]}) for batch in seen)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: {"all": " ".join(x)}, r'one str at ["all"]'),
        (lambda x: {"outputs": ["boxes", "scores"]}, r'list of 2 at ["outputs"]'),
        (lambda x: {name: np.ones(2) for name in x}, "shape (2,) at"),
        (lambda x: (x, np.zeros((2, len(x)))), "shape (2, 1) at [1]"),
    ],
)
def test_what_is_not_one_requests_reaches_nobody(function, cause):
    for error in in_one_batch(function, ["mine", "yours"]):
        assert cause in str(error)


def test_a_request_with_too_many_numbers_for_a_batch_fails_alone():
    with fl.Server("m", lambda x: x[0], max_batch=2), fl.Client("m") as client:
        with pytest.raises(fl.RemoteError, match="each number is an array"):
            client.call(list(range(5000)), timeout=PATIENCE_S)
        assert client.call([5], timeout=PATIENCE_S) == 5


def test_an_lstm_and_modules_that_take_a_dict_or_keywords(torch):
    class ByName(torch.nn.Module):
        def forward(self, ids, mask=None):
            return ids if mask is None else ids * mask

    class Whole(torch.nn.Module):
        def forward(self, batch):
            return batch["ids"] * batch["mask"]

    lstm, steps = torch.nn.LSTM(3, 2), np.ones((4, 3), np.float32)
    with fl.Server("m", lstm), fl.Client("m") as client:
        output, (hidden, _) = client.call(steps, timeout=PATIENCE_S)
        assert np.allclose(output, lstm(torch.from_numpy(steps))[0].detach())
        assert np.array_equal(hidden[0], output[-1])
    for module in ByName(), Whole():
        values = [{"mask": np.array([0, 1]), "ids": np.array([n, n])} for n in (3, 4, 5)]
        assert np.array(in_one_batch(module, values)).tolist() == [[0, 3], [0, 4], [0, 5]]


@pytest.mark.slow
@pytest.mark.timeout(600)  # It downloads the model, once.
def test_a_hugging_face_classifier_needs_no_wrapper(torch):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    classify, texts = transformers.pipeline("text-classification", name), ["Superb!", "So dull."]
    replies = in_one_batch(classify, texts)
    assert [reply["label"] for reply in replies] == ["POSITIVE", "NEGATIVE"]
    tokens = [dict(classify.tokenizer(text, padding="max_length", max_length=8)) for text in texts]
    values = [{key: np.array(row) for key, row in one.items()} for one in tokens]
    replies = in_one_batch(classify.model, values)
    assert [reply["logits"].argmax() for reply in replies] == [1, 0]


@pytest.mark.slow
def test_a_detector_with_ragged_outputs_and_text_labels_needs_only_a_lambda(torch):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    backbone = transformers.ResNetConfig(depths=[1], hidden_sizes=[16], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 12}
    config = transformers.DetrConfig(backbone_config=backbone, init_std=1.0, num_labels=3, **sizes)
    torch.manual_seed(0)
    model, names = transformers.DetrForObjectDetection(config).eval(), np.array(["a", "b", "c", ""])

    def keep_best(logits, boxes, count):
        best = logits.max(-1).values.argsort(descending=True)[:count]
        return {"boxes": boxes[best], "labels": names[logits[best].argmax(-1).tolist()].tolist()}

    def detect(x):
        return list(map(keep_best, (y := model(x["image"])).logits, y.pred_boxes, x["count"]))

    values = [{"image": torch.rand(3, 32, 32), "count": count} for count in (0, 2, 5)]
    for value, reply in zip(values, in_one_batch(detect, values, arrays="torch"), strict=True):
        (alone,) = detect({"image": value["image"][None], "count": [value["count"]]})
        assert (reply["boxes"].shape, reply["labels"]) == ((value["count"], 4), alone["labels"])
        assert np.allclose(reply["boxes"], alone["boxes"].detach(), atol=1e-3)
