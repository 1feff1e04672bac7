"""A BCOS group's "momentum": Lightning reads β there, which changes nothing unless written."""

import copy

import pytest
from support import assert_identical, feed, parameter, params_of, small_model, through_disk
from torch.distributed.checkpoint import state_dict as distributed

from stochapprox.optim import BCOS, _momentum_setting


@pytest.fixture(autouse=True)
def as_under_lightning(monkeypatch):
    monkeypatch.setattr(_momentum_setting, "_READERS", ["pytest"])


def test_other_programs_see_no_such_key(monkeypatch):
    monkeypatch.setattr(_momentum_setting, "_READERS", [])
    assert "momentum" not in after_edit().param_groups[0]


def test_a_wrappers_copy_of_a_live_group_can_be_stored():
    assert through_disk(dict(after_edit().param_groups[0]))["momentum"] == 0.7


def after_edit(copier=lambda optimizer: optimizer, **edit):
    optimizer = BCOS([parameter((5,))], beta=0.7)
    feed(optimizer, [0])
    optimizer = copier(optimizer)
    optimizer.param_groups[0].update(edit)
    feed(optimizer, [1, 2])
    return optimizer


def reloaded(optimizer):
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    return optimizer


@pytest.mark.parametrize("copier", [lambda optimizer: optimizer, copy.deepcopy, reloaded])
def test_either_key_sets_beta_and_momentum_shows_it(copier):
    by_beta, by_momentum = after_edit(copier, beta=0.2), after_edit(copier, momentum=0.2)
    assert_identical(params_of(by_beta), params_of(by_momentum))
    assert not params_of(by_beta)[0].equal(params_of(after_edit(copier))[0])
    assert by_beta.param_groups[0]["momentum"] == 0.2


def test_a_momentum_that_was_written_stays_when_beta_changes():
    optimizer = reloaded(after_edit(momentum=0.2))
    optimizer.param_groups[0]["beta"] = 0.5
    feed(optimizer, [3])
    expected = after_edit(beta=0.2)
    feed(expected, [3])
    assert_identical(params_of(optimizer), params_of(expected))


def test_keys_and_values_are_plain():
    (group,) = after_edit().param_groups
    assert {type(key) for key in group} == {str}
    assert type(group["momentum"]) is float


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("edit", [{}, {"momentum": 0.2}], ids=str)
def test_a_flattened_distributed_checkpoint_loads(edit):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=True)
    models = small_model(), small_model()
    saved, resumed = (BCOS(model.parameters(), beta=0.7) for model in models)
    for optimizer in (saved, resumed):
        optimizer.param_groups[0].update(edit)
        feed(optimizer, [0])
    flat = through_disk(distributed.get_optimizer_state_dict(models[0], saved, options=options))
    distributed.set_optimizer_state_dict(models[1], resumed, flat, options=options)
    for optimizer in (saved, resumed):
        optimizer.param_groups[0]["beta"] = 0.5
        feed(optimizer, [1])
    assert_identical(resumed.state_dict(), saved.state_dict())
    assert resumed.param_groups[0]["momentum"] == edit.get("momentum", 0.5)
