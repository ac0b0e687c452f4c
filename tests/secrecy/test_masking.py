"""What counts as a credential. Each one is built as the test runs, so that no scanner finds it in this file."""

import json
import random
import string
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opscope.recording.masking.masks import masked_attributes, masked_command, masked_facts, masked_source, masked_text

WORD = "FAKE_" + str(6 * 7)


def drawn(count, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(count).choices(letters, k=count))


HEX = drawn(40, "0123456789abcdef")
SHAPED = [
    "hf" + "_" + drawn(34),
    "sk" + "-" + drawn(48),
    "sk" + "-ant-api03-" + drawn(90),
    "sk" + "-proj-" + drawn(60),
    "ghp" + "_" + drawn(36),
    "github" + "_pat_" + drawn(82),
    "AK" + "IA" + drawn(16, string.ascii_uppercase),
    "AI" + "za" + drawn(35),
    "glpat" + "-" + drawn(20),
    "xoxb" + "-1234-5678-" + drawn(24),
    ".".join(["ey" + "J" + drawn(20), "ey" + "J" + drawn(30), drawn(43)]),
]


def filled(template, value=WORD):
    return template.replace("§", value).replace("HEX", HEX).replace("¦", ":")


@pytest.mark.parametrize(
    "line",
    [
        "--hf_token §",
        "--token §",
        "--api-key=§",
        "--apikey §",
        "--password §",
        "-password §",
        "--dbPassword §",
        "--db_pass §",
        "--wandb_key §",
        "--tracker_token §",
        "--aws_secret_access_key §",
        "wandb.api_key=§",
        "+db.password=§",
        "++logger.comet.api_key=§",
        "--set=db.password=§",
        "--env HF_TOKEN=§",
        "WANDB.API_KEY §",
        "--opts lr=1,password=§,depth=2",
        '--config {"lr":0.1,"hub":{"token":"§"}}',
        '--config={"api_keys":["§"]}',
        "db={user:me,password:§}",
        "--data s3¦//§@bucket/path",
        "--db=postgresql¦//§@host:5432/runs",
        "--url https://host/data?split=train&token=§&page=2",
        "--url https://host/data?key=§",
        "--url https://host/data?X-Amz-Signature=§",
        "--header Authorization:§",
    ],
)
def test_a_credential_in_a_command_is_masked_and_the_rest_stays(line):
    masked = masked_command(["train.py", *filled(line).split(), "--lr", "0.1"])

    assert masked == ["train.py", *filled(line, "***").split(), "--lr", "0.1"]
    assert masked_command(masked) == masked


@pytest.mark.parametrize("value", ["two words", "a,b&c'd\"e", "123456", "-dash", "x", "naïve", "a=b", "[x y"])
def test_a_password_may_be_anything(value):
    assert masked_command(["--password", value, f"db.password={value}"]) == ["--password", "***", "db.password=***"]


@pytest.mark.parametrize("user", ["me:§", ":§", "me:a@§", "me:a/b+§"])
def test_the_whole_user_part_of_a_url_is_masked(user):
    assert masked_command([filled(f"s3¦//{user}@bucket/path")]) == ["s3://***@bucket/path"]


@pytest.mark.parametrize("token", SHAPED, ids=range(len(SHAPED)))
def test_a_token_of_a_known_shape_is_masked_under_any_name(token):
    assert masked_command(["--note", token, f"x={token}"]) == ["--note", "***", "x=***"]
    assert masked_source(f'x = "{token}"  # {token}') == 'x = "{0}"  # {0}'.format("*" * len(token))
    assert masked_text(f"ValueError: {token} was refused") == "ValueError: *** was refused"


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --max-new-tokens=64 --tokens_per_batch 4096 --max_token 77",
        "--tokenizer gpt2 --tokenizer_name=bert-base-uncased tokenizer.pad_token=<pad> --eos_token </s>",
        "--mask_token [MASK] --stop_token END_OF_TEXT --pad_token_id 0 --token_dropout 0.1 --think_token <think>",
        "--key_dim 64 --key loss --sort_key val/loss --cache_key HEX --text_key input_ids --num_key_value_heads 8",
        "--revision HEX --run_id 3f2a9c1e --model Wav2Vec2ForCTC --author someone --passes 3 --pass 2",
        "--use_auth_token --lr 0.1 --hf_token True --token none",
        "--password_file /run/db --api_key_env OPENAI_API_KEY --credentials ~/gcp.json",
        "wandb.api_key=${oc.env:WANDB_API_KEY} model.key=encoder.layers.0.attn",
        "--data s3://bucket/a@b --hub hf://datasets/org/name@main --url http://host:8080/a@b?page=2",
        '--config {"max_tokens":512,"pad_token":"<pad>","key":"loss"}',
    ],
)
def test_look_alikes_in_a_command_stay(line):
    words = ["train.py", *filled(line).split()]
    assert masked_facts({"command": words}) == {"command": words}


@pytest.mark.parametrize(
    "source",
    [
        'API_KEY = "§"',
        "self.password: str | None = '§'",
        'SECRET_KEY_BASE = b"§"',
        'HF_TOKEN = """§"""',
        'token = (\n    "§"\n    "§"\n)',
        'secret = "§" + \\\n    "§"',
        'SECRETS = {"hub": "§"}',
        'SMTP_PASS = "§"',
        "# my hf token §",
        'API_KEYS = ["§", "§"]',
        'user, password = name, "§"',
        'os.environ["X_TOKEN"] = "§"',
        'os.environ["X_KEY"] = "§"',
        'os.environ.setdefault("WANDB_API_KEY", "§")',
        'os.environ.update({"X_TOKEN": "§", "MODE": "offline"})',
        'token = os.getenv("MINE", "§")',
        'token = os.environ.get("HF_TOKEN") or "§"',
        'login(token="§")',
        'huggingface_hub.login("§")',
        'wandb.login(anonymous="never", key="§")',
        'load(name, token="§", revision="HEX")',
        'def connect(host="db", password="§", port=5432): pass',
        'config = {"user": "me", "password": "§", "host": "db"}',
        'config["db"]["password"] = "§"',
        'get(url, headers={"Authorization": "Bearer §", "Accept": "text/plain"})',
        'get(url, headers={"X-Api-Key": "§"})',
        'get(url, auth=("me", "§"))',
        'header = "Bearer §"',
        'parser.add_argument("--api-key", type=str, default="§", help="the key")',
        'flags.DEFINE_string("hf_token", "§", "the token")',
        'run(["upload", "--token", "§", "model"])',
        'os.system("upload --token § model")',
        'url = "mysql¦//§@db/runs"',
        'dsn = "Server=db;Password=§;Port=1"',
        'text = "{\\"api_key\\": \\"§\\"}"',
        'text = """\ndb:\n  password: §\n  port: 1\n"""',
        'if password == "§": pass',
        "# export HF_TOKEN=§",
        "x = 1  # password: §",
        "# the password is §",
        "# API key: §",
        '# login(token="§")',
        "%env WANDB_API_KEY=§",
        "!upload --token §",
        'PASSWORD = "§"\nconnect("me", "§")',
        'broken = (]\npassword = "§',
    ],
)
def test_a_credential_in_source_is_masked_and_the_rest_stays(source):
    assert masked_source(filled(source)) == filled(source, "*" * len(WORD))


def test_a_key_is_a_credential_if_it_looks_random():
    assert masked_source(f'KEY = "{HEX}"') == f'KEY = "{"*" * 40}"'


@pytest.mark.parametrize("joint", ["\n", "\\n", '\\n"\n    "', "\n# "])
def test_a_private_key_is_masked_however_it_is_spelt(joint):
    body = [drawn(64), drawn(65)[1:] + "+/", "Qx=="]
    lines = ["-----BEGIN RSA " + "PRIVATE KEY-----", *body, "-----END RSA " + "PRIVATE KEY-----"]
    starred = [lines[0], *("*" * len(line) for line in body), lines[-1]]

    assert masked_source(f'pem = """{joint.join(lines)}"""\nx = 1') == f'pem = """{joint.join(starred)}"""\nx = 1'


@pytest.mark.parametrize(
    "source",
    [
        'Tokenizer(pad_token="<pad>", eos_token="</s>", unk_token="[UNK]", bos_token="<|begin_of_text|>")',
        'tokenizer.add_special_tokens({"pad_token": "PADDING_0", "sep_token": "\\n"})',
        'token = "hello"; tokens = ["a_long_word", "another"]; think_token = "<think>"',
        "key = jax.random.key(0); key, subkey = jax.random.split(key); private_key = jax.random.key(12345)",
        'cache_key = "HEX"; sort_key = "loss"; key = "model.layers.10.self_attn.q_proj.weight"',
        'load("gpt2", revision="HEX", max_tokens=512, key_dim=64, token=True)',
        'token = os.environ["HF_TOKEN"]; password = getpass("Your password: "); api_key = config["openai_key"]',
        'token = os.getenv("HF_TOKEN"); login(token=token); wandb.login(key=os.environ["WANDB_API_KEY"])',
        'headers = {"Authorization": f"Bearer {token}"}; other = {"Authorization": "Bearer " + token}',
        'url = f"postgres¦//{user}:{password}@{host}/db"; remote = "ssh://git@host/repo"',
        "# second pass: normalise",
        'if api_key: mode = "online"',
        'if not token:\n    raise ValueError("token missing")',
        'columns = ["password", "username"]; api_key = ""; api_key_env = "OPENAI_API_KEY"',
        'parser.add_argument("--hf_token", default=None, help="Hugging Face token")',
        'os.environ["TOKENIZERS_PARALLELISM"] = "false"',
        '"""Args:\n    token: The token to use.\n    password: str\n    key: shape [batch, heads]\n"""',
        "# the next token is sampled, and the key is split; Bearer authentication needs a password first",
        'if line.startswith("-----BEGIN ' + 'PRIVATE KEY-----"):\n    return parse_private_key(line)',
    ],
)
def test_look_alikes_in_source_stay(source):
    assert masked_source(filled(source)) == filled(source)


PIECES = [
    "password",
    "token",
    "=",
    ":",
    " ",
    "\n",
    '"',
    "'",
    '"""',
    "#",
    "(",
    ")",
    "[",
    "\\",
    "é",
    "名",
    "://",
    "@",
    WORD,
]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_masking_keeps_every_line_and_column(text):
    for before, after in zip(text.encode(), masked_source(text).encode(), strict=True):
        assert after == before or (after == ord("*") and before != ord("\n"))


def test_attributes_stay_json():
    attributes = {"dim": 1, "url": filled("s3¦//me:§@bucket"), "inner": json.dumps({"token": WORD}), "key": "loss"}

    masked = json.loads(masked_attributes(json.dumps(attributes)))

    assert masked == attributes | {"url": "s3://***@bucket", "inner": '{"token": "***"}'}


ODD = [
    *("a", "A", "a1", " ", "\\", '"', "'a", '"""', "(", "[a", "{", "-", "key=", "token ", 'key="', "a.token", "://", "://a:"),
    *("eyJ", "eyJaaaaaaaaa.", "sk-", "Bearer ", "key={", "BEGIN PRIVATE" + " KEY-", "://{a}", "key=aB", "auth("),
]  # fmt: skip


def test_odd_text_does_not_take_for_ever():
    """At this size a pattern that is quadratic needs minutes for one text, and all of these need seconds."""
    program = """if True:
        import sys
        from opscope.recording.masking.masks import masked_command, masked_source
        for piece in sys.argv[1:]:
            text = piece * (100_000 // len(piece))
            for wrapped in (text, f'token = "{text}!"', f"# key={text}"):
                assert len(masked_source(wrapped)) == len(wrapped)
            masked_command(["--key", text])
    """
    assert subprocess.run([sys.executable, "-c", program, *ODD], timeout=300).returncode == 0
