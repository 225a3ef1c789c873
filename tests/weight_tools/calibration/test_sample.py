import pytest
import torch

from weight_tools.calibration import Sample


def varied(windows, length=64):
    return torch.randint(256, (windows, length))


def test_judges_come_from_windows_that_are_not_fitted_to():
    pool = varied(100)
    sample = Sample.draw(pool, 25, 256, "the text")
    assert (sample.fitted, sample.record()["windows"]) == (25 * 64, 25)
    assert sample.judges.tolist() == list(range(25 * 64, 27 * 64))
    assert len(sample.tokens.unique(dim=0)) == 27
    assert torch.equal(sample.tokens[[0, 12, 24]], pool[[0, 50, 99]])


def test_a_text_with_no_window_to_spare_gives_up_its_end():
    sample = Sample.draw(varied(1, 128), 48, 256, "the text")
    assert (sample.fitted, sample.judges.tolist()) == (96, list(range(96, 128)))


def test_a_passage_that_was_fitted_to_does_not_judge():
    pool = varied(3)
    pool[1, :40] = pool[0, :40]
    judges = Sample.draw(pool, 2, 256, "the text").judges - 128
    assert judges.tolist() == [*range(11), *range(40, 64)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.full((20, 64), 7), "prose.txt repeats itself"),
        (lambda: varied(1, 45).repeat(1, 64).view(-1, 64), "prose.txt repeats itself"),
        (lambda: varied(20) % 10, "prose.txt is too uniform.* 10 different"),
        (lambda: varied(1, 32), "32 tokens of prose.txt are too few"),
    ],
)
def test_degenerate_text_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        Sample.draw(make(), 8, 256, "prose.txt")
