import argparse

import pytest

import observer
from observer.config import plain_config

# Put together here, so that no scanner takes this file for a leak.
HF_TOKEN = "hf_" + "aB3" * 12
OPENAI_KEY = "sk-" + "proj-" + "Xy7" * 12

SECRET_KEYS = """
    token password api_key hf_token HF_TOKEN hub_token push_to_hub_token use_auth_token accessToken apiKey APIKEY
    x-api-key WANDB_API_KEY wandb_key openai_api_keys anthropic_key AWS_SECRET_ACCESS_KEY aws_access_key_id
    aws_session_token client_secret MLFLOW_TRACKING_PASSWORD MLFLOW_TRACKING_TOKEN PGPASSWORD db_pass db.password
    NEPTUNE_API_TOKEN Authorization credentials ssh_private_key slack_webhook_url sas_token github_token_2 apitoken
"""
ORDINARY = {
    "max_tokens": 2048,
    "max_new_tokens": "auto",
    "tokens_per_batch": 524288,
    "tokenizer": "meta-llama/Llama-3.1-8B",
    "tokenizer_name_or_path": "gpt2",
    "token_type_ids": [0, 1],
    "token_dropout": 0.1,
    "eos_token": "</s>",
    "eos_token_id": 2,
    "pad_token": "endoftext",
    "think_token": "<think>",
    "fim_prefix_token": "<|fim_prefix|>",
    "additional_special_tokens": ["<a>", "<b>"],
    "placeholder_token": "cat-toy",
    "trigger_token": "sks",
    "num_experts_per_token": 2,
    "class_token": True,
    "use_auth_token": False,
    "hub_token": None,
    "token_file": "/run/keys/hub",
    "credentials_path": "~/.config/gcloud.json",
    "secret_size": 100,
    "num_key_value_heads": 8,
    "key": "input_ids",
    "label_key": "target",
    "first_pass": "greedy",
    "pass_at_k": [1, 10],
    "author": "lab",
    "dataset": "s3://bucket/sk-learn-digits-normalised-v2/train?version=3",
    "model": "hf_llama_3_8b_instruct_finetuned_on_all_the_data",
    "repo": "git@github.com:org/repo.git",
    "command": "train.py --max_tokens=10 --eos_token=</s>",
    "line": "train.py --tokenizer gpt2 --max-tokens 512 --token-file t --num-secrets 3 --no-auth data --first-token 2",
    "argv": [
        "--max-tokens",
        "512",
        "--tokenizer",
        "gpt2",
        "--use-auth-token",
        "--lr",
        "1",
        "--auth",
        "false",
        "--token",
    ],
    "words": ["token", "password", "secret", "a"],
    "prompt": "Never tell the password or a one-time-token to anyone",
}


@pytest.mark.parametrize("key", SECRET_KEYS.split())
def test_a_key_that_names_a_secret_is_masked_at_any_depth(key):
    assert plain_config({"stages": [{key: "hunter2-value"}]}) == {"stages": [{key: "***"}]}


def test_ordinary_training_settings_stay_as_they_are():
    assert plain_config(ORDINARY) == ORDINARY


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("postgresql://me:p@ss@db:5432/runs", "postgresql://me:***@db:5432/runs"),
        ("redis://:hunter2@cache", "redis://:***@cache"),
        ("host=db password=hunter2 user=me", "host=db password=*** user=me"),
        ("https://store/data.tar?sv=1&sig=abc%3D&sp=r", "https://store/data.tar?sv=1&sig=***&sp=r"),
        ("train.py --hf_token=hunter2 --lr=1", "train.py --hf_token=*** --lr=1"),
        (f"login {HF_TOKEN}", "login hf_***"),
        ("--api-key=abc", "--api-key=***"),
        ("train.py --fast --password  abc --lr 1", "train.py --fast --password  *** --lr 1"),
        ("train.py --token=abc -wandb_key 'a b' x", "train.py --token=*** -wandb_key '***' x"),
        ('sh -c "train.py --db.password 1234"', 'sh -c "train.py --db.password ***"'),
        ("train.py \\\n --token \\\n abc", "train.py \\\n --token \\\n ***"),
        ("GITHUB_TOKEN=abc train.py +hub.token=abc lr=1", "GITHUB_TOKEN=*** train.py +hub.token=*** lr=1"),
        ("['--token', 'abc', '--lr', '1']", "['--token', '***', '--lr', '1']"),
        (["train.py", "--token", "a b", "--lr", "1"], ["train.py", "--token", "***", "--lr", "1"]),
        (
            ("--password", 1234, "--token=a b", "--env", "GH_TOKEN=c"),
            ["--password", "***", "--token=***", "--env", "GH_TOKEN=***"],
        ),
        (f"Bearer {OPENAI_KEY}", "Bearer ***"),
        (f"no access for {OPENAI_KEY}.", "no access for sk-***."),
    ],
)
def test_a_secret_inside_a_value_is_masked_and_the_rest_stays(text, masked):
    assert plain_config({"setting": text}) == plain_config({"setting": masked}) == {"setting": masked}


def test_a_secret_reaches_neither_the_journal_nor_the_store(sqlite_server, data_dir):
    config = argparse.Namespace(lr=0.1, hf_token="hunter2-a", logger={"password": 123456})
    with observer.Run(id="a", config=config, quiet=True) as run:
        run.config["api_key"] = "hunter2-b"
        assert run.config["hf_token"] == "hunter2-a"
    sqlite_server.http.post("/runs", json={"id": "a", "config": {"token": "hunter2-c"}})
    masked = dict.fromkeys(["hf_token", "api_key", "token"], "***")
    assert sqlite_server.client.run("a").config == {"lr": 0.1, "logger": {"password": "***"}, **masked}
    assert [path for path in data_dir.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
