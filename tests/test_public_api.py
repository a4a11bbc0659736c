"""Whatever a release made public is still there, and takes the calls that it took. Additions are free."""

import json
from pathlib import Path

import pytest

from tests.public_api import describe

RELEASES = sorted((Path(__file__).parent / "fixtures" / "public_api").glob("*.json"))

# What a `**keywords` took. A function may name them all in its place.
_PPO = """learning_rate num_envs num_steps update_epochs num_minibatches gamma gae_lambda clip_coef ent_coef vf_coef
max_grad_norm anneal_lr max_episode_steps reward"""
_SORTER = "l1 learning_rate weight_decay batch_size max_grad_norm unique one_hot_positions values measure_every"
KEYWORDS = {"si.train_agent": _PPO.split(), "si.train_sorter": _SORTER.split()}


def parsed(parameters):
    """The names by position, the names by keyword, the required names, and the stars of `*args` and `**keywords`."""
    star = next((index for index, each in enumerate(parameters) if each.startswith("*")), len(parameters))
    slash = parameters.index("/") if "/" in parameters else 0

    def names(part):
        return [each.rstrip("=") for each in part if each[0] not in "*/"]

    required = names(each for each in parameters if not each.endswith("="))
    stars = {each.count("*") for each in parameters if each.startswith("*") and each != "*"}
    return names(parameters[:star]), names(parameters[slash:]), required, stars


def takes_every_call(old, new, keywords=None):
    (old_places, old_names, old_required, old_stars), (places, names, required, stars) = parsed(old), parsed(new)
    if 2 in old_stars - stars and keywords is not None:
        old_names, old_stars = old_names + keywords, old_stars - {2}
    same_places = places == old_places if 1 in old_stars else places[: len(old_places)] == old_places
    return same_places and set(old_names) <= set(names) and set(required) <= set(old_required) and old_stars <= stars


def losses(released, current):
    lost = [f"{name} is gone" for name in released if name not in current]
    for name in sorted(released.keys() & current.keys()):
        old, new = released[name], current[name]
        if isinstance(old, list) and isinstance(new, list):
            kept = takes_every_call(old, new, KEYWORDS.get(name))
        else:
            kept = old is None or old == new
        lost += [f"{name} was {old}, and is {new}"] * (not kept)
    return lost


def test_every_released_name_is_there_and_takes_the_same_calls():
    current = describe()
    lost = [f"{file.stem}: {loss}" for file in RELEASES for loss in losses(json.loads(file.read_text()), current)]
    assert RELEASES
    assert not lost, "\n".join(lost)


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("a b= * c=", True),
        ("a= b= c= d= * e=", True),
        ("a b= * d= c= **more", True),
        ("a b= *", False),
        ("a b= * **more", False),
        ("a d= b= * c=", False),
        ("a * b= c=", False),
        ("a b * c=", False),
        ("a b= * c= d", False),
        ("a / b= * c=", False),
        ("x b= * c=", False),
    ],
)
def test_a_signature_may_only_grow(new, kept):
    assert (losses({"f": ["a", "b=", "*", "c="]}, {"f": new.split(), "g": None}) == []) is kept


def test_a_lost_name_star_or_kind_is_reported():
    released = {"f": ["**more"], "g": ["*items"], "h": [], "--quick": "a switch", "field": None}
    current = {"f": ["*", "a="], "g": ["a=", "*items"], "h": None, "--quick": "an option with a value"}
    assert len(losses(released, current)) == len(released)
