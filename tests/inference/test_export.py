import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import aatmatch_fast
from aatmatch_fast import export, load_model, models, predict
from aatmatch_fast.data import ImageFormat
from aatmatch_fast.inference.model_file import TrainedModel
from aatmatch_fast.models.classifier import Classifier
from tests.inference.photos import aatmatch

RUN_ALONE = """
import json, sys
import numpy as np, torch

sys.modules["aatmatch_fast"] = None
facts = {"classes": "", "image": ""}
network = torch.export.load(sys.argv[1], extra_files=facts).module()
images = torch.from_numpy(np.load(sys.argv[2]))
print(json.dumps([json.loads(facts["classes"]), network(images).tolist(), network(images[:1]).tolist()]))
"""


def as_the_docs_say(paths, height, width):
    images = [Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BILINEAR) for path in paths]
    return np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255


def assert_agrees_with_predict(run, paths, classes, probabilities):
    expected = list(predict(load_model(run), paths))
    assert [classes[number] for number in np.argmax(probabilities, 1)] == [row.prediction for row in expected]
    assert np.max(probabilities, 1) == pytest.approx([row.confidence for row in expected], abs=1e-5)


def open_session(path):
    return pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])


def test_onnx_runtime_agrees_with_predict(run, photos, tmp_path):
    out, paths = tmp_path / "model.onnx", sorted(photos.glob("test/*/*"))
    assert aatmatch("export", run, "--out", out) == 0
    assert list(tmp_path.iterdir()) == [out]
    assert bytes(Path(aatmatch_fast.__file__).parent) not in out.read_bytes()
    session = open_session(out)
    facts = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    images = as_the_docs_say(paths, facts["image"]["height"], facts["image"]["width"])
    assert session.get_inputs()[0].shape[0] == "batch"
    for count in (1, len(paths)):
        (probabilities,) = session.run(["probabilities"], {"images": images[:count]})
        assert_agrees_with_predict(run, paths[:count], facts["classes"], probabilities)


def test_pt2_runs_without_this_package(run, photos, tmp_path):
    paths, format = sorted(photos.glob("test/*/*")), load_model(run).format
    assert aatmatch("export", run, "--out", tmp_path / "model.pt2") == 0
    np.save(tmp_path / "images.npy", as_the_docs_say(paths, format.height, format.width))
    command = [sys.executable, "-c", RUN_ALONE, "model.pt2", "images.npy"]
    classes, many, one = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert_agrees_with_predict(run, paths, classes, many)
    assert_agrees_with_predict(run, paths[:1], classes, one)


@pytest.mark.parametrize(("name", "mean"), [("wrn-28-2", [0.4]), ("timm/test_resnet", [0.4, 0.5, 0.6])])
def test_other_networks_on_grey_oblong_images(tmp_path, name, mean):
    format = ImageFormat(32, 40, 1)
    classifier = Classifier(models.build(name, 2, format), mean, mean).eval()
    export(TrainedModel(classifier, name, ("a", "b"), format), tmp_path / "model.onnx")
    images = torch.rand(3, 1, 32, 40, generator=torch.Generator().manual_seed(0))
    (probabilities,) = open_session(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    assert probabilities == pytest.approx(classifier(images).softmax(1).detach().numpy(), abs=1e-5)


def test_an_unknown_format(run, tmp_path, capsys):
    assert aatmatch("export", run, "--out", tmp_path / "model.pb") == 2
    assert ".onnx or .pt2" in capsys.readouterr().err
