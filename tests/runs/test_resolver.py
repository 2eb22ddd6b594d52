"""What is decided for the user, with the facts of the data and the machine passed in."""

from dataclasses import replace

import pytest
from pydantic import Field
from torch import nn

from aatmatch_fast import Backbone, Config, InputError, methods
from aatmatch_fast.hardware import Machine
from aatmatch_fast.methods.aatmatch import AatMatch, AatMatchSettings
from aatmatch_fast.methods.pi import Pi
from aatmatch_fast.runs.resolver import check_machine
from tests.training import cases
from tests.training.cases import GPU, resolved

RESNET = "timm/resnet18.a1_in1k"


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", dict(methods.METHODS))


def but_the_name(settings):
    return settings.flat() | {"method.name": None}


@pytest.mark.parametrize(
    ("parent", "name", "options"),
    [
        (AatMatch, "aatmatch", {"data": "photos"}),
        (AatMatch, "aatmatch", {"recipe": "cifar10-quick"}),
        (AatMatch, "aatmatch", {"data": "photos", "model": RESNET}),
        (Pi, "pi", {"recipe": "pi-laine"}),
    ],
)
def test_an_empty_subclass_gets_its_parents_settings(parent, name, options):
    child = methods.register("child")(type("Child", (parent,), {}))
    methods.register("grandchild")(type("Grandchild", (child,), {}))
    expected, *found = (resolved(Config(method=method, **options))[0] for method in (name, "child", "grandchild"))
    assert expected.method != parent.Settings(name=name), "the recipe says something for it"
    assert list(map(but_the_name, found)) == [but_the_name(expected)] * 2


def test_a_subclass_keeps_its_own_defaults_and_its_own_table(tmp_path):
    class Bolder(AatMatchSettings):
        threshold_floor: float = Field(0.3)

    methods.register("child")(type("Child", (AatMatch,), {"Settings": Bolder}))
    (tmp_path / "run.toml").write_text("[for.child]\nmethod.k = 2\n[for.aatmatch]\nmethod.k = 3\nmethod.radius = 0.5")
    method = Config("photos", method="child", file=tmp_path / "run.toml").method
    assert (method.threshold_floor, method.epsilon, method.k, method.radius) == (0.3, 0.004, 2, 0.5)


def test_a_built_in_method_takes_no_other_ones_table():
    assert Config(method="flexmatch", settings={"for.fixmatch.train.mu": 2}).train.mu == 4


@pytest.mark.parametrize("name", ["aatmach", "AatMatch", "fixmtach", "mean_teacher", "fixmattch"])
def test_a_misspelt_table_is_refused(name):
    with pytest.raises(InputError, match=rf"\[for.{name}\] names no method. Did you mean"):
        Config(settings={f"for.{name}.train.mu": 2})


@pytest.mark.parametrize("name", ["teacher-match", "adamatch", "crmatch", "aatmatch2"])
def test_a_table_for_a_plugin_that_is_not_loaded_is_legal_and_mentioned(name, cli, tmp_path):
    status, printed = cli("train", "--steps", 1, "--set", f"for.{name}.method.colour=2", "--out", tmp_path / "run")
    assert status == 0 and f"[for.{name}] is not used" in printed


def test_tau_is_never_undone_by_the_floor(tmp_path):
    assert resolved(Config("photos", settings={"method.tau": 0.5}))[0].method.threshold_floor == 0.5
    with pytest.raises(InputError, match=r"method\.tau = 0\.5 is below method\.threshold_floor = 0\.6"):
        Config(settings={"method.tau": 0.5, "method.threshold_floor": 0.6})
    raised, _ = resolved(Config("photos", settings={"method.threshold_floor": 0.99}))
    (tmp_path / "config.toml").write_text(raised.to_toml())
    assert Config(file=tmp_path / "config.toml").method == raised.method


@pytest.mark.parametrize("recipe", ["fine-tune", "fine-tune-gently"])
def test_a_fine_tuning_recipe_does_not_train_from_scratch_unasked(recipe):
    with pytest.raises(InputError, match="--model"):
        resolved(Config("photos", recipe=recipe))


def test_a_named_recipe_fine_tunes_a_pretrained_network():
    alone, _ = resolved(Config("photos", model=RESNET, steps=9))
    named, _ = resolved(Config(recipe="cifar10-250", model=RESNET))
    at_any_length = alone.optimizer.model_copy(update={"rated_steps": None})
    assert (named.optimizer, named.model) == (at_any_length, alone.model) and named.optimizer.name == "adamw"
    assert (named.data.labels, named.train.steps, named.train.batch_size, named.train.mu) == (250, 2**20, 64, 7)
    assert resolved(Config(recipe="cifar10-250", model=RESNET, lr=0.1))[0].optimizer.lr == 0.1
    assert resolved(Config("photos", recipe="fine-tune-gently", model=RESNET))[0].optimizer.lr == 5e-5


@pytest.mark.parametrize(
    ("model", "machine", "size", "resize"),
    [
        ("vit_small_patch14_dinov2.lvd142m", cases.CPU, (70, 70), "bicubic"),
        ("vit_small_patch14_dinov2.lvd142m", GPU, (224, 224), "bicubic"),
        ("deit_tiny_distilled_patch16_224", cases.CPU, (64, 64), "bicubic"),
        ("inception_v3", cases.CPU, (80, 80), "bicubic"),
        ("resmlp_12_224", cases.CPU, (224, 224), "bicubic"),
        ("resnet18.tv_in1k", cases.CPU, (48, 64), "bilinear"),
    ],
)
def test_a_network_gets_a_size_that_it_takes_and_its_own_filter(model, machine, size, resize):
    settings, found = resolved(Config("photos", recipe="fine-tune", model=f"timm/{model}"), (600, 800), machine)
    assert (found, settings.data.resize) == (size, resize)


def test_a_pretrained_module_is_fine_tuned_like_a_named_one():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    own = Backbone.from_module(module, mean=[0.5] * 3, std=[0.2] * 3, resize="bicubic")
    (found, _), (named, _) = resolved(Config("photos"), own=own), resolved(Config("photos", model=RESNET))
    assert (found.optimizer, found.data, found.train) == (named.optimizer, named.data, named.train)
    fixed = replace(own, accepts=lambda height, _: height == 224)
    assert resolved(Config("photos"), (600, 800), own=fixed)[1] == (224, 224)


@pytest.mark.parametrize(("bfloat16", "ranks"), [(True, 1), (False, 1), (False, 4)])
def test_an_automatic_batch_fits_the_card(bfloat16, ranks):
    """WRN-28-2 keeps two tensors for each of its 25 norms, which the layers' shapes give."""
    norms = [(16, 64)] + [(32, 64)] * 8 + [(64, 32)] * 8 + [(128, 16)] * 8
    per_row = sum(2 * channels * side**2 for channels, side in norms) * (2 if bfloat16 else 4)
    config = Config("photos", model="wrn-28-2")
    small, large = (resolved(config, (64, 64), Machine(True, bfloat16, gb << 30, ranks))[0].train for gb in (8, 80))
    assert large.batch_size == 64
    needed = small.batch_size // ranks * (2 + 3 * small.mu) * per_row
    assert 0.2 < needed / (8 << 30) < 0.6


def test_a_batch_that_was_asked_for_stays():
    config = Config("photos", model="wrn-28-2", batch_size=512)
    assert resolved(config, (64, 64), Machine(True, True, 8 << 30))[0].train.batch_size == 512


def test_bfloat16_is_refused_on_a_card_without_it():
    t4 = Machine(gpu=True, bfloat16=False)
    assert resolved(Config(), machine=t4)[0].train.precision == "fp32"
    with pytest.raises(InputError, match=r"no bfloat16.*--precision fp32"):
        check_machine(resolved(Config(precision="bf16"), machine=t4)[0], t4)


def test_swift_gets_one_recipe_however_it_is_asked_for():
    ways = [
        {"model": "swift"},
        {"recipe": "swift"},
        {"recipe": "own-images"},
        {"settings": {"model.pretrained": False}},
    ]
    first, *others = (resolved(Config("photos", **way))[0].replace({"model.pretrained": True}) for way in ways)
    assert others == [first] * 3 and (first.optimizer.name, first.train.weak_pass) == ("muon", "momentum")
    named_set, _ = resolved(Config("svhn", model="swift"))
    assert (named_set.optimizer, named_set.method, named_set.train) == (first.optimizer, first.method, first.train)
    assert not named_set.augment.flip


def test_a_named_recipe_keeps_its_batch_and_length_with_swift():
    named, alone = (resolved(Config("photos", model="swift", recipe=name))[0] for name in ("cifar10-250", None))
    assert (named.optimizer, named.method) == (alone.optimizer, alone.method)
    assert (named.data.labels, named.train.steps, named.train.batch_size, named.train.mu) == (250, 2**20, 64, 7)


def test_muons_rate_and_decay_come_and_go_with_it():
    def optimizer(model, name=None, **flags):
        settings = {"optimizer.name": name} if name else {}
        return resolved(Config("photos", model=model, settings=settings, **flags))[0].optimizer

    assert optimizer("swift", "sgd") == optimizer("small") != optimizer("swift") == optimizer("small", "muon")
    assert optimizer("swift-4", "sgd", recipe="cifar10-quick") == optimizer("small")
    assert optimizer(RESNET, "muon") == optimizer(RESNET).model_copy(update={"name": "muon"})
    assert optimizer(RESNET, recipe="cifar10-quick") == optimizer(RESNET, recipe="cifar10-250")


def test_a_named_set_is_the_papers_until_it_is_given_a_length():
    def floor(*source, **flags):
        return resolved(Config(*source, **flags))[0].method.threshold_floor

    assert (
        floor("cifar10")
        == floor("cifar10", steps=2**20)
        == floor(recipe="cifar10-250", steps=500)
        == floor("digits", steps=500)
        == 0
    )
    assert floor("cifar10", steps=500) == floor("svhn", minutes=5) == 0.7


@pytest.mark.parametrize("model", ["swift", RESNET])
def test_a_setting_of_the_attack_is_never_idle_for_a_recipes_sake(model):
    def attacks(settings):
        return resolved(Config("photos", model=model, settings=settings))[0].method.attack

    assert attacks({"method.epsilon": 0.01}) and attacks({"for.aatmatch.method.attack_every": 2})
    assert not attacks({}) and not attacks({"method.epsilon": 0.01, "method.attack": False})


def test_a_swift_runs_own_file_serves_another_method_optimiser_or_attack(tmp_path):
    (file := tmp_path / "config.toml").write_text(resolved(Config(tmp_path, model="swift"))[0].to_toml())
    for change in ({}, {"method.name": "fixmatch"}, {"optimizer.name": "sgd"}, {"method.epsilon": 0.01}):
        stored, fresh = Config(file=file, settings=change), Config(tmp_path, model="swift", settings=change)
        assert resolved(stored)[0] == resolved(fresh)[0], change
