"""What is masked, and what stays readable."""

import json
import shlex

import pytest

from gputui.config.secrets import masked, secrets_in
from gputui.runs.run import Run
from support.recordings import recording

COMMIT = "2ef66650a1b2c3d4e5f60718293a4b5c6d7e8f90"
WITH_A_SECRET = """--hf-token SECRET
--secret_key SECRET
--key SECRET
--db_pass SECRET
--dbpass SECRET
--hftoken SECRET
--wandbkey SECRET
--token_hf SECRET
--password_db SECRET
--api_key_openai SECRET
--password=SECRET
--wandbApiKey SECRET
--aws-access-key-id SECRET
--slack_webhook_url SECRET
wandb.key=SECRET
+logger.comet.api_key=SECRET
HF_KEY=SECRET
PGPASSWORD=SECRET
{"api_key":"SECRET"}
{"auth":{"token":"SECRET"},"lr":1}
https://host/data.tar?sv=1&sig=SECRET&sp=r
https://host/x?X-Amz-Signature=SECRET
https://SECRET@github.com/org/repo.git
postgresql://me:SECRET@db:5432/runs
https://hooks.slack.com/SECRET
https://discord.com/api/webhooks/SECRET""".splitlines()


@pytest.mark.parametrize("secret", ["hunter2-x", "swordfish", "9183746502"])
@pytest.mark.parametrize("words", WITH_A_SECRET)
def test_a_secret_is_masked_as_words_in_a_shells_line_and_in_a_message(words, secret):
    command, stored = (f"t.py {words} --lr 1".replace("SECRET", one).split() for one in (secret, "***"))
    assert masked(command) == masked(stored) == stored
    assert masked(["sh", "-c", " ".join(command)])[2] == " ".join(stored)
    for message in (shlex.join(command), f"Command '{command}' failed.", json.dumps(command)):
        assert secret not in masked(message)


@pytest.mark.parametrize(
    "secret",
    [
        f"hf_{'a' * 30}",
        "sk-proj-abcdefghij0123456789abcdefghij",
        "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
        "q7ZpL0xVb3NcT9wKe2RfYh5M",
    ],
)
def test_a_value_with_the_shape_of_a_secret_is_masked_under_any_name(secret):
    assert masked(["t.py", "--x", secret, f"no access for {secret}."]) == [
        "t.py",
        "--x",
        "***",
        "no access for ***.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "--max_new_tokens 64 --tokenizer gpt2 --pad_token x --eos_token_id 50256 --token_file t.txt",
        f"--revision {COMMIT} commit={COMMIT} git@github.com:org/repo.git ssh://git@host/repo",
        "--text_key text --sort-key eval/loss --num_pass 2 --use_auth_token True --key ~/.ssh/id_rsa",
        "meta-llama/Meta-Llama-3-8B-Instruct Qwen2VLForConditionalGeneration http://host:8080/a@b",
        "KeyError: 'token'. Missing key: encoder.weight, in the backward pass: 3 ms",
        "key = self.k_proj(x); best = max(rows, key=lambda row: row[0]); attend(query=q, key=k)",
        "undefined symbol: _ZN2at4_ops5zeros4callEN3c108ArrayRefINS2_6SymIntEEENS2_8optionalIbEE",
        'File "/venv/site-packages/mmengine/hooks/checkpoint_hook.py", line 3',
        "--sig 1e-3 --high_pass 20000 --n_token 10000 --sort_key val/acc_top10 --padding_token <pad>",
        "--wandb online --password_file pw.txt --user_tokens 65536 METRIC_KEY=val_loss /hooks/saver/out.pt",
        "Qwen2MoeSparseMoeBlock AutoModelForSeq2SeqLM CrossAttnDownBlock2D Qwen3NextForCausalLM",
        "unexpected key: model.layers.10.self_attn.q_proj.weight. In the backward pass: CUDA error",
        "--token $HF_TOKEN --api_key {key}",
    ],
)
def test_ordinary_settings_and_messages_stay_readable(text):
    assert masked(text) == text
    assert not text.startswith("--") or masked(text.split()) == text.split()


@pytest.mark.parametrize(
    "start",
    [
        "--api_keys ",
        "--hf_tokens ",
        "--wandb_api ",
        "--api_key_prod ",
        "Authorization: token ",
        "wandb login --relogin ",
        "curl -s -u me:",
    ],
)
def test_a_key_in_hex_is_masked_where_something_says_that_it_is_one(start):
    assert masked(start + COMMIT) == start + "***"


def test_a_known_secret_is_masked_where_nothing_else_would_tell():
    known = secrets_in(
        ["t.py", "--key", "exception"], {"DB_PASSWORD": "swordfish", "PWD": "/data/x", "A": "plain"}
    )
    assert masked({"kind": "exception", "message": "swordfish is wrong in /data/x"}, known) == {
        "kind": "exception",
        "message": "*** is wrong in /data/x",
    }


def test_a_secret_that_an_older_run_has_stored_is_in_no_verdict():
    folder = recording(
        "script-healthy", config=lambda config: config["command"].extend(["--key", "swordfish"])
    )
    assert "swordfish" in folder.meta.config.command
    assert "swordfish" not in repr(Run(folder).verdict())
