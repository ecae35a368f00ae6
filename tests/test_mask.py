import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ompplace import parse_mask


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("12,3-5,4", "3-5,12"),
        ("\t2 - 4 ,, 9,\r\n", "2-4,9"),
        ("'8\u201311'", "8-11"),
        ("[2, 3, 64]", "2-3,64"),
        ("1-10:3", "1,4,7,10"),
        ("0-11:1/6", "0,6"),
        ("0-5,^1-2", "0,3-5"),
        ("0x101", "0,8"),
        ("0x00000002,0x00000000", "33"),
        ("{4:2},{9}", "4-5,9"),
        ("{0,1}:2:8", "0-1,8-9"),
    ],
)
def test_accepts(text, cpus):
    assert str(parse_mask(text)) == cpus


def test_bare_hex_only_on_request():
    assert str(parse_mask("00000001,00000010", hex=True)) == "4,32"
    with pytest.raises(ValueError, match="hex"):
        parse_mask("00000001,00000010")


@pytest.mark.parametrize(
    ("text", "culprit"),
    [("0,9-4,12", "9-4"), ("1,x,2", "x"), ("0,70000", "70000"), ("0-99999999999", "99999999999")],
)
def test_error_points_at_the_fault(text, culprit):
    with pytest.raises(ValueError) as caught:
        parse_mask(text)
    *_, shown, carets = str(caught.value).splitlines()
    assert culprit in shown[carets.index("^") : carets.rindex("^") + 1]


@given(st.text("0123456789-,:/^{}[]x af\x1b\0\u2013", max_size=24) | st.text(max_size=12))
def test_any_text_parses_or_gives_a_printable_error(text):
    try:
        cpus = parse_mask(text)
    except ValueError as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        assert parse_mask(str(cpus)) == cpus


def test_reference_cases(reference):
    cases = json.loads((reference / "masks.json").read_text())
    assert [str(parse_mask(text)) for text, _ in cases["accept"]] == [cpus for _, cpus in cases["accept"]]
    for text, _ in cases["refuse"]:
        with pytest.raises(ValueError, match=r"\^"):
            parse_mask(text)


@given(
    st.integers(0, 3000), st.integers(1, 700), st.integers(-4, 40), st.integers(1, 700), st.integers(-4, 40)
)
def test_long_repeats(first, count, stride, copies, shift):
    expected = {
        6000 + first + step * stride + copy * shift for step in range(count) for copy in range(copies)
    }
    if max(expected) < 65536:
        assert set(parse_mask(f"{{{6000 + first}:{count}:{stride}}}:{copies}:{shift}")) == expected
    taken, group, last = copies % 5 + 1, copies % 5 + 1 + abs(shift), first + count * abs(stride)
    assert list(parse_mask(f"{first}-{last}:{taken}/{group}")) == [
        cpu for cpu in range(first, last + 1) if (cpu - first) % group < taken
    ]
