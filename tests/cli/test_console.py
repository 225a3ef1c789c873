from mxfp4_linear.cli import console


def test_piped_progress_has_a_line_for_each_layer_with_the_time_left(capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    with console.progress() as progress:
        for done in range(7, 11):  # as in a run that resumes
            progress("Calibrating", done, 10)
            clock[0] += 40
    assert capsys.readouterr().err.splitlines() == [
        "Calibrating: 7 of 10",
        "Calibrating: 8 of 10, 0:01:20 left",
        "Calibrating: 9 of 10, 0:00:40 left",
        "Calibrating: 10 of 10, took 0:02:00",
    ]


def test_a_stage_of_many_steps_has_few_lines(capsys):
    with console.progress() as progress:
        for done in range(1, 5001):
            progress("Writing", done, 5000)
    assert len(capsys.readouterr().err.splitlines()) == 11
