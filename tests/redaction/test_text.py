import inspect
import string
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from observer.config import plain_config
from observer.limits import MAX_NAME_BYTES, check_id, check_name, printable
from observer.redaction.names import NameTable
from observer.redaction.structures import redact_value
from observer.redaction.text import redact_text
from tests.redaction import corpus
from tests.redaction.corpus import CANARY, PASSWORD


@pytest.mark.parametrize("text", corpus.SECRET_TEXTS)
def test_secret_is_masked(text):
    redacted = redact_text(text)
    assert CANARY not in redacted
    assert redact_text(redacted) == redacted
    assert CANARY not in redact_text(repr(RuntimeError(text)))


@pytest.mark.parametrize("value", corpus.SECRET_VALUES, ids=str)
def test_secret_in_structure_is_masked(value):
    redacted = redact_value(value)
    assert CANARY not in str(redacted)
    assert redact_value(redacted) == redacted


@pytest.mark.parametrize("text", corpus.ORDINARY_TEXTS)
def test_ordinary_text_is_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize("key", ["3f9a1c7e" * 8, "123e4567-e89b-12d3-a456-426614174000"])
def test_hexadecimal_key_of_unknown_service_is_masked(key):
    config = dict.fromkeys(["together_key", "wandb_api", "run_key"], key)
    assert redact_value(config) == {"together_key": "***", "wandb_api": "***", "run_key": key}


@pytest.mark.parametrize(("original", "replacement"), [("\n", "\r"), (" ", "\N{NO-BREAK SPACE}")])
def test_other_whitespace_is_equivalent_and_preserved(original, replacement):
    for text in [*corpus.SECRET_TEXTS, *corpus.ORDINARY_TEXTS]:
        variant = text.replace(original, replacement)
        assert redact_text(variant) == redact_text(text).replace(original, replacement)
        assert CANARY not in redact_text(repr(variant))


def test_ordinary_config_is_unchanged():
    assert redact_value(corpus.ORDINARY_CONFIG) == corpus.ORDINARY_CONFIG


@pytest.mark.parametrize(
    "template",
    [
        "curl -H 'Authorization: Bearer §' https://example.org",
        '{"api_key":"§","lr":1}',
        '{"password":§,"lr":1}',
        "Settings(lr=0.1, api_key='§', seed=1)",
        "connect(password=§)",
        "db:\n  password: §  # rotated\n  host: x",
        "password: |\n  §\nlr: 1",
        "Server=db;Pwd=§;Encrypt=yes",
        "['env', 'API_KEY=§', 'x']",
        "https://host/data?access_token=§&page=2",
        "https://host/data?password=§&page=2",
        "app:§@db/runs",
        "CREATE USER 'app'@'%' IDENTIFIED BY '§' REQUIRE SSL",
        "user=me,password=§,port=5432",
        "postgresql://app:§@db/runs?owner=me@example.org",
    ],
)
def test_text_around_secret_is_unchanged(template):
    assert redact_text(template.replace("§", PASSWORD)) == template.replace("§", "***")


@settings(max_examples=500)
@given(
    templates=st.lists(st.sampled_from(corpus.TEMPLATES), min_size=1, max_size=3),
    middle=st.text(string.ascii_letters + string.digits, min_size=8, max_size=40),
    before=st.sampled_from(corpus.ORDINARY_TEXTS),
)
def test_random_secret_is_masked_among_other_lines(templates, middle, before):
    closed = [template for template in templates[:-1] if not template.startswith(('{"password": "§ ', '"-----'))]
    text = "\n".join([before, *closed, templates[-1]]).replace("§", f"{CANARY}0{middle}{CANARY}")
    redacted = redact_text(text)
    assert CANARY not in redacted
    assert redacted.startswith(before)


FRAGMENTS = [
    *[
        "token",
        "password",
        "--token",
        "api_key",
        "Authorization",
        "Bearer",
        "value",
        "name",
        "a",
        "1",
        "***",
        "://",
        "@",
        "curl",
        "IDENTIFIED BY ",
        "\r",
        "-u",
        "\\n",
    ],
    *" \n=:,;&?/'\"\\()[]{}<>#-|",
    ": ",
    PASSWORD,
    corpus.VENDOR_TOKENS[0],
]


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=16).map("".join))
def test_redaction_is_idempotent(text):
    redacted = redact_text(text)
    assert redact_text(redacted) == redacted


@pytest.mark.parametrize("text", [f"postgresql://app:{PASSWORD}@db", corpus.VENDOR_TOKENS[0]])
def test_truncation_reveals_no_part_of_secret(text):
    for max_chars in range(len(text)):
        assert "F" not in printable(text, max_chars)
    for check, padding in [(check_name, 0), (check_id, 110)]:
        with pytest.raises(ValueError, match=r"\*\*\*") as raised:
            check(f"{' ' * (padding + 10)}{text} {'x' * MAX_NAME_BYTES}")
        assert CANARY not in str(raised.value)


def test_names_that_differ_only_in_secrets_stay_distinct():
    names = ["token=a", "token=***", "token=*** #2", "token=b", f"{'x' * 500} pw=a", f"{'é' * 253} pw=a", "loss"]
    names.append(names[-2].replace("=a", "=b"))
    table = NameTable()
    stored = [check_name(table.redact(name)) for name in names]
    assert stored[:2] == ["token=***", "token=*** #2"]
    assert len(set(stored)) == len(names)
    assert [table.redact(name) for name in names] == stored


def test_config_keys_that_differ_only_in_secrets_keep_their_values():
    config = plain_config({"redis://:a@cache": 1, "redis://:b@cache": 2})
    assert config == plain_config(config) == {"redis://:***@cache": 1, "redis://:***@cache #2": 2}


def count_work(text):
    """Return the number of calls that redacting `text` makes, and the characters that its patterns consume."""
    counts = [0, 0]

    def count_event(frame, event, result):
        counts[0] += event in ("call", "c_call")
        if event == "return" and frame.f_code.co_name.startswith("_find") and isinstance(result, tuple):
            counts[1] += result[1] - result[0]

    redact_text(text[:1000])
    previous = sys.getprofile()
    sys.setprofile(count_event)
    try:
        redact_text(text)
    finally:
        sys.setprofile(previous)
    return counts


@pytest.mark.parametrize(
    "unit", ["token=", "pad_token=", "pad_token=[", "token=(", "--token ", "max_tokens: ", "password:\n", "key='"]
)
def test_work_grows_linearly(unit):
    small, large = count_work(unit * 200), count_work(unit * 800)
    assert large[0] <= 4.5 * small[0]
    assert large[1] <= 4.5 * small[1]


@pytest.mark.frameworks
def test_trainer_settings_are_unchanged():
    transformers, lightning = pytest.importorskip("transformers"), pytest.importorskip("lightning")
    classes = [transformers.Seq2SeqTrainingArguments, transformers.WhisperConfig, transformers.GPT2Config]
    classes += [transformers.LlamaConfig, lightning.Trainer, lightning.pytorch.callbacks.ModelCheckpoint]
    names = {name for each in classes for name in inspect.signature(each).parameters}
    names |= {
        *transformers.GenerationConfig().to_dict(),
        *transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    }
    assert len(names) > 200
    for value in ("auto", 2, [1, 2]):
        config = dict.fromkeys(names - {"hub_token"}, value)
        assert redact_value(config) == config
