import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from mxfp4_linear.cli import COMMANDS, main
from tests.checkpoints import SMOLLM2, rewrite, tensors_of, tiny_checkpoint, write_text


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source")


@pytest.mark.parametrize("command", [(), *zip(COMMANDS)])
def test_help_has_an_example_and_does_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "mxfp4_linear.cli", *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert re.search(r"Examples?:\s+mxfp4 ", done.stdout)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_generate_answers_with_a_real_model(run):
    code, out, err = run(
        "generate", SMOLLM2, "--prompt", "What is the capital of France?", "--max-new-tokens", 8
    )
    assert (code, out) == (0, "The capital of France is Paris.\n")
    assert "Quantizing" in err
    assert re.search(r"weights 269\.0 MB -> 11\d\.\d MB; 8 tokens at \d+\.\d tokens/s", err)


def test_generate_stops_at_the_end_of_the_context(run, source):
    code, _, err = run("generate", source, "--prompt", "x" * 125)
    assert code == 0 and "3 tokens" in err


def test_generate_samples_and_takes_a_system_prompt(run, source):
    def answer(*options):
        code, out, err = run("generate", source, "--prompt", "hi", "--max-new-tokens", 12, *options)
        return out if code == 0 else err

    greedy, hot = answer(), ("--temperature", 1)
    assert answer(*hot, "--seed", 1) == answer(*hot, "--seed", 1) != answer(*hot, "--seed", 2)
    assert answer(*hot, "--top-p", 1e-9) == greedy != answer(*hot)
    assert "give a temperature" in answer("--seed", 1)
    assert "no chat template" in answer("--system", "Be brief")
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert answer() == greedy != answer("--system", "Be brief")


def test_version(run):
    assert run("--version")[:2] == (0, f"mxfp4-linear {version('mxfp4-linear')}\n")


def test_activations_by_their_bits_and_patterns_between_commas(run, source, tmp_path):
    options = "--activations", "W4A8", "--ignore", "o_proj, re:.*1.mlp.d{1,2}own_proj", "--json"
    for command in ("convert", source, tmp_path / "dest"), ("check", source, "--device", "h100"):
        layers = json.loads(run(*command, *options)[1])["layers"]
        assert {layer["activations"] for layer in layers} == {"mxfp8"}
        left = [layer["name"] for layer in layers if re.search("o_proj|down", layer["name"])]
        assert left == ["model.layers.0.mlp.down_proj"]


def test_eval_as_a_release_gate(run, source, tmp_path):
    text = write_text(tmp_path / "text.txt")
    command = "eval", source, "--text", text, "--windows", 2, "--activations", "w4a16", "--json"
    code, out, err = run(*command, "--max-kl", 0)
    result = json.loads(out)
    assert code == 1 and "--max-kl is 0" in err and run(*command, "--max-kl", 9)[0] == 0
    names = [result[key] for key in ("model", "reference", "data", "version")]
    assert names == [str(source), str(source), str(text), version("mxfp4-linear")]
    run("convert", source, tmp_path / "dest")
    assert "add --reference" in run("eval", tmp_path / "dest", "--text", text, "--max-kl", 9)[2]


def test_convert_check_and_eval(run, source, tmp_path):
    dest, text = tmp_path / "dest", write_text(tmp_path / "text.txt")
    code, out, err = run("convert", source, dest, "--ignore", "typo", "--ignore", "o_proj")
    assert code == 0 and "'typo' matches no layer" in err
    assert re.search(r"model.layers.\*.mlp.up_proj +2 +bf16 +- +0.1\d\d to 0.1\d\d", out)
    assert re.search(r"Worst: model.layers.\d", out) and "ignored by 'o_proj'" in out
    assert "12 MXFP4 layers" in out

    code, out, _ = run("convert", source, tmp_path / "dry", "--dry-run", "--json")
    assert code == 0 and len(json.loads(out)["layers"]) == 14

    code, out, _ = run("check", dest, "--device", "h100", "--tp", 2)
    assert code == 0 and re.search(r"model.layers.\*.mlp.gate_up_proj +2 +128 +64 +bf16", out)
    assert out.endswith(" of weights on each of 2 x h100\n")
    code, out, err = run("check", dest, "--device", "h100", "--tp", 3, "--json")
    assert code == 1 and json.loads(out)["ok"] is False and "sizes that work" in err

    common = "eval", dest, "--reference", source, "--text", text, "--windows", 2
    code, out, _ = run(*common, "--json", "--plot", tmp_path / "errors.png")
    assert code == 0 and (kl := json.loads(out)["kl"]) > 0
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    code, out, err = run("eval", dest, "--text", text, "--plot", tmp_path / "errors.png")
    assert (code, out) == (1, "") and "add --reference" in err
    assert re.search(rf"KL divergence \(nats\) +{kl:.3f}", run(*common)[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate ./absent --prompt hi", "'./absent' not found"),
        ("generate {0} --prompt hi --activations int8", "unknown activations"),
        ("generate {0} --prompt hi --device tpu9", "unknown device"),
        ("generate {0} --prompt " + "x" * 128, "context"),
        ("convert {0} {0}/inside", "inside the source"),
        ("convert {0} {0}.out --calibration absent.txt", "absent.txt"),
        ("convert {0}/config.json {0}.out", "is a file"),
        ("check {0} --device voodoo", "unknown device 'voodoo'"),
        ("eval {0} --text {0}/tokenizer_config.json --window-size 999", "context"),
        ("eval {0} --text absent.txt --plot {0}/absent/errors.png", "missing or read-only"),
        ("eval {0} --text absent.txt --plot errors.docx", "end its name in .png"),
        ("bench --device cpu --plot speed", "end its name in .png"),
    ],
)
def test_a_mistake_gets_one_line(run, source, arguments, message):
    code, out, err = run(*arguments.format(source).split())
    assert (code, out) == (1, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("generation_config.json", "[1]", "generation_config.json must hold a JSON object"),
        ("generation_config.json", '{"max_new_tokens": -1}', "generation_config.json is not valid"),
        ("chat_template.jinja", "{% if %}", "chat template fails"),
        ("tokenizer.json", "{}", "cannot load the tokenizer"),
    ],
)
def test_a_damaged_companion_gets_one_line(run, source, file, content, message):
    (source / file).write_text(content)
    code, out, err = run("generate", source, "--prompt", "hi")
    assert (code, out) == (1, "")
    assert err.splitlines()[-1].startswith("error: ") and message in err.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_saved_by_notepad_give_the_same_answer(run, source, encoding):
    command = "generate", source, "--prompt", "hi", "--max-new-tokens", 4
    clean = run(*command)[:2]
    for path in source / "config.json", source / "generation_config.json":
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert run(*command)[:2] == clean and clean[0] == 0


def test_names_reach_the_terminal_as_text(run, source, tmp_path):
    tensors = tensors_of(source)
    tensors["[bold red]\x1b]0;title\x07[/].weight"] = tensors["lm_head.weight"]
    code, _, err = run("convert", rewrite(source, tensors), tmp_path / "dest")
    assert code == 1 and r"[bold red]\x1b]0;title\x07[/]" in err
