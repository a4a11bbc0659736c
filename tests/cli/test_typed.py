import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortinterp import checks
from sortinterp.cli import typed


@pytest.mark.parametrize(
    "text",
    [
        *("3,1,2", "3 1 2", "[3, 1, 2]", "(3,1,2,)", " 3;1;2\r\n", "3\t1\t2", "[3 1 2]", "'3,1,2'", "{3, 1, 2}"),
        *("array([3, 1, 2])", "tensor([3., 1., 2.])", '["3", "1", "2"]', "[[3, 1, 2]]", "3 , 1 , 2", "+3 01 2e0"),
        *("3\N{NO-BREAK SPACE}1\N{NO-BREAK SPACE}2", "\N{FULLWIDTH DIGIT THREE}\N{FULLWIDTH COMMA}1,2", "\ufeff3,1, 2"),
    ],
)
def test_sequences(text):
    assert typed.sequence(text) == [3, 1, 2]


@given(st.lists(st.integers() | st.floats(allow_nan=False), min_size=1), st.sampled_from([",", " ", ", ", ";"]))
def test_any_numbers_read_back(items, separator):
    assert typed.sequence(separator.join(map(repr, items))) == typed.sequence(repr(items)) == items


@pytest.mark.parametrize("text", ["1,5 2,5 0,5", "1,5;2,5", "1,000 2,000", "3,,2", ",3", "", "[]"])
def test_an_unclear_sequence_is_refused(text):
    with pytest.raises(ValueError, match=r"part of a number|is missing"):
        typed.sequence(text)


@pytest.mark.parametrize("text", ["1M", "1m", "1 M", "1e6", "1E+06", "1_000_000", "1,000,000", "1 000 000", "1000k"])
def test_step_counts(text):
    (listed,) = typed.values("steps", text)
    assert checks.whole("steps", listed) == checks.whole("steps", typed.one_value("steps", text)) == 1_000_000


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("d_model", "2,4,8", [2, 4, 8]),
        ("d_model", "[2, 4,8]", [2, 4, 8]),
        ("d_model", "2; 4; 8", [2, 4, 8]),
        ("d_model", "64,128", [64, 128]),
        ("d_model", "64 128", [64, 128]),
        ("d_model", "1,024", [1024]),
        ("length", "4-6,8", [4, 5, 6, 8]),
        ("length", "4 \N{EN DASH} 6", [4, 5, 6]),
        ("seed", "0,1", [0, 1]),
        ("d_model", "2,128", [2, 128]),
        ("num_envs", "8,128", [8, 128]),
        ("max_episode_steps", "2,000", [2000]),
        ("max_episode_steps", "50,100,200", [50, 100, 200]),
        ("max_episode_steps", "1 500", [1, 500]),
        ("steps", "300,10k", [300, "10k"]),
        ("steps", "5,10", [5, 10]),
        ("snapshots", "0,5k", [0, "5k"]),
        ("snapshots", "0,10,1k,5k", [0, 10, "1k", "5k"]),
        ("vf_coef", "0,1,2", [0, 1, 2]),
        ("steps", "1M,2M", ["1M", "2M"]),
        ("steps", "100,000, 2,000,000", [100_000, 2_000_000]),
        ("snapshots", "0,100k", [0, "100k"]),
        ("snapshots", "0,1000", [0, 1000]),
        ("learning_rate", "1e-3,2.5e-4", [1e-3, 2.5e-4]),
        ("l1", "0,1e-6", [0, 1e-6]),
        ("ent_coef", "0,0.01", [0, 0.01]),
        ("reward", "sparse,shaped", ["sparse", "shaped"]),
        ("anneal_lr", "False,true", [False, True]),
    ],
)
def test_lists(name, text, expected):
    assert typed.values(name, text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("steps", text) for text in ["1,5M", "250,500", "100,000,200,000", "250.000", "1,000 000"]),
        *(("learning_rate", text) for text in ["0,001", "2,5e-4"]),
        *(("steps", text) for text in ["1,25k", "12,75M", "1,250k", "0,5M", "1,5M,2,5M", "500k,1,5M"]),
        *(("max_episode_steps", text) for text in ["1,500", "12,500", "1,5k"]),
        ("snapshots", "1,5k"),
        ("batch_size", "8,192"),
        ("seed", "1,500"),
        ("ent_coef", "0,5"),
        ("ent_coef", "0,5,0,9"),
        ("seed", "9-0"),
        ("seed", "0-99999999999"),
        ("seed", ","),
    ],
)
def test_an_unclear_value_is_refused(name, text):
    with pytest.raises(ValueError, match=name):
        typed.values(name, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3", [0, 1, 2]),
        ("3,4", [3, 4]),
        ("3 4", [3, 4]),
        ("3..4", [3, 4]),
        ("[3]", [3]),
        ("3-3", [3]),
        ("3,", [3]),
        ("1,000", [*range(1000)]),
    ],
)
def test_a_lone_number_counts_seeds(text, expected):
    assert list(typed.seeds([text])) == expected


def test_numbers_after_an_option_join_it_and_the_folder_does_not():
    words = ["sweep", "--d_model", "[2,", "4]", "--steps=1M", "2M", "--seed", "0", "2026_runs", "--out", "a_b=c"]
    expected = ["sweep", "--d-model", "[2, 4]", "--steps=1M 2M", "--seed", "0", "2026_runs", "--out", "a_b=c"]
    assert typed.with_lists_joined(words) == expected


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--anneal-lr False runs", "--set=anneal_lr=False runs"),
        ("--anneal_lr=no,yes runs", "--set=anneal_lr=no,yes runs"),
        ("--anneal-lr 0 1 runs", "--set=anneal_lr=0 1 runs"),
        ("--shared-critic no,yes runs", "--set=shared_critic=no,yes runs"),
        ("--anneal-lr runs", "--anneal-lr runs"),
    ],
)
def test_the_value_of_a_flag_is_not_taken_for_the_folder(words, expected):
    assert " ".join(typed.with_lists_joined(["sweep", *words.split()])) == f"sweep {expected}"


def test_words_after_a_flag_or_a_choice_join_it():
    words = ["sweep", "--shared-critic", "no", "yes", "--normalization-type", "none", "LN", "runs"]
    expected = ["sweep", "--set=shared_critic=no yes", "--normalization-type", "none LN", "runs"]
    assert typed.with_lists_joined(words) == expected


def test_repeated_seeds_add_up_and_a_count_stands_alone():
    assert typed.seeds(["0,1", "5-6"]) == [0, 1, 5, 6]
    with pytest.raises(ValueError, match="cannot be given twice"):
        typed.seeds(["2", "5,6"])


@given(st.integers(1000, 9999), st.sampled_from(["steps", "snapshots", "max_episode_steps", "num_steps", "seed"]))
def test_a_number_with_a_thousands_mark_is_itself_or_refused(number, name):
    if number % 1000 in range(100, 145):  # such as 8,128, which is as likely a list
        number += 100
    with contextlib.suppress(ValueError):
        assert typed.values(name, f"{number:,}") == [number]


@given(st.lists(st.integers(1, 10**9).filter(lambda number: number >= 1000), min_size=1), st.sampled_from(" ,"))
def test_plain_whole_numbers_read_back(numbers, separator):
    assert typed.values("steps", separator.join(map(str, numbers))) == numbers


def test_moves_are_names_or_lists_of_permutations():
    assert typed.values("moves", "any, prefix") == typed.values("moves", "['any', 'prefix']") == ["any", "prefix"]
    assert typed.values("moves", "any [[1, 0, 2],[1,2,0]]") == ["any", [[1, 0, 2], [1, 2, 0]]]
    for text in ("1,0,2", "[[1 0 2]]", "[[1,0,2],[1,2,0]", ""):
        with pytest.raises(ValueError, match="permutations in quotes"):
            typed.values("moves", text)


@pytest.mark.parametrize("option", ["--moves adjacent any", "--moves=any prefix", "--reward sparse shaped"])
def test_a_second_choice_is_not_taken_for_the_folder(option):
    *joined, folder = typed.with_lists_joined(["sweep", *option.split(), "runs"])
    assert (joined[-1].split()[-2:], folder) == (option.split()[-2:], "runs")


@pytest.mark.parametrize("text", ["2.000", "1\N{NO-BREAK SPACE}500", "12\N{NARROW NO-BREAK SPACE}500"])
def test_a_spreadsheets_thousands_never_become_a_small_number(text):
    with pytest.raises(ValueError, match="max_episode_steps"):
        [checks.whole("max_episode_steps", each) for each in typed.values("max_episode_steps", text)]
    assert checks.real("vf_coef", typed.one_value("vf_coef", "1.000")) == 1
    assert typed.values("max_episode_steps", "2\N{NO-BREAK SPACE}000") == [2000]
