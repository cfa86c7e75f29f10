"""Secrets are hidden in source and in data, and nothing else is."""

from pathlib import Path

import pytest

from nbdist.display.output.display_limiter import DisplayLimiter
from nbdist.display.output.limiter import OutputLimiter
from nbdist.tracking import redaction
from nbdist.tracking.redaction import HIDDEN, redact, redact_value

RANDOM = "Zq7Lm2Xv9Rt4Kp8Wn3Yb6Hc1Df5Gj0Sa"
PROVIDER_TOKENS = [
    *(prefix + RANDOM for prefix in ["hf_", "ghp_", "github_pat_11A_", "sk-", "sk-ant-api03-"]),
    *(prefix + RANDOM for prefix in ["sk-proj-", "glpat-", "xoxb-123-456-", "AIza", "pypi-"]),
    "AIza" + "Sy-Zq7Lm2Xv9_Rt4Kp8Wn3-Yb6Hc1Df5_Gj",
    "hf_" + "a" * 34,
    "AKIA" + "ABCDEFGH23456789",
    f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}",
]
# The secret replaces `§`.
SOURCE_TEMPLATES = r'''
password = "§"
connect(host="db", passwd='§')
DB_PASS: str | None = "§"
config = {"clientSecret": "§", "lr": 0.1}
os.environ["AWS_SECRET_ACCESS_KEY"] = "§"
os.environ.setdefault("HF_TOKEN", "§")
key = os.getenv("OPENAI_API_KEY") or "§"
load(name, token="§")
load(token=token,password="§")
MISTRAL_KEY = "§"
self.api_key = SecretStr("§")
secret = """§"""
assert password == "§"
parser.add_argument("--api-key", type=str, default="§")
subprocess.run(["tool", "--token", "§"])
login("§")
wandb.login(key="§", relogin=True)
server.login("me", "§")
requests.get(url, auth=("me", "§"))
url = "postgresql://trainer:§@db.invalid/data"
url = "redis://:§@db.invalid:6379"
url = "https://example.invalid/data?id=1&access_token=§&page=2"
dsn = "host=db password=§ user=me"
dsn = "Server=db;Pwd=§;"
body = "{\"password\": \"§\"}"
headers = {"Authorization": "§"}
header = "Bearer §"
!curl -H "Authorization: Basic §" example.invalid
!curl -H 'X-Api-Key: §' example.invalid
!curl -u me:§ example.invalid
!hf auth login --token §
!sshpass -p '§' ssh -p 22 host
!docker login -u me -p § example.invalid
!mysqldump -u me -p§ data
!PGPASSWORD=§ psql
%env HF_TOKEN=§
%env HF_TOKEN §
export HF_TOKEN=§
HF_TOKEN=§
+HF_TOKEN=§
python train.py --password=§ --token §
# password: §
pem = """-----BEGIN RSA PRIVATE KEY-----§-----END RSA PRIVATE KEY-----"""
'''.strip().splitlines()
ORDINARY_SOURCE = r"""
generate(max_tokens=512, tokenizer="gpt2", pad_token="<pad>", token=token)
tokenizer.add_special_tokens({"eos_token": "</s>", "mask_token": "extra_id_0"})
token = "hello"; next_token = logits.argmax(); START_TOKEN = "startseq"; token = 50256
load(token=True, use_auth_token=args.hf_token, api_key=os.environ["API_KEY"], password=None)
revision = "5db8ac5e0f1a2b3c4d5e6f708192a3b4c5d6e7f8"; run_id = "20270108-052548-a1b2c3"
sorted(rows, key="validation_loss_2"); cache_key = "resnet50-imagenet"; LABEL_KEY = "class_id"
password = getpass("Password: "); print("token: ", token, "api_key=" + api_key, "!")
headers = {"Authorization": f"Bearer {token}"}; url = f"db://me:{password}@host"
def login(token: str, password: str = "", secret: bytes | None = None): ...
columns = ["password", "email"]; names = ["HF_TOKEN", "WANDB_API_KEY"]
hf_hub_download(hf_tokenizer_configuration_directory); name = "sk-learn-baseline-with-features"
url = "http://localhost:8888/@me"; pin = "git+https://example.invalid/a/b@5db8ac5"
remotes = "git@example.invalid:a/b", "ssh://git@example.invalid/a"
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("hf_bert_base_5db8ac5e0f1a2b3c4d5e6f70")
forward_pass = "greedy"; pwd = "/home/me"; token_path = "/run/token1"
!hf auth login --token $HF_TOKEN
# The password is read from a file, and api_key: the service's key, from HF_TOKEN if set.
# load(token=os.environ["HF_TOKEN"], password=password)
""".strip().splitlines()


@pytest.fixture(autouse=True)
def isolate_known_keys(monkeypatch):
    monkeypatch.setattr(redaction, "known_api_keys", set())


@pytest.mark.parametrize("secret", ["hunter2abc", "fake-password-01", RANDOM])
def test_secret_is_hidden_by_its_context(secret):
    for template in SOURCE_TEMPLATES:
        for newline in "\n", "\r\n":
            source = newline.join(["x = 'kept'", template, "y = 'kept'"])
            expected = source.replace("§", HIDDEN)
            assert redact(source.replace("§", secret)) == expected
            assert redact(expected) == expected


def test_secret_is_hidden_by_its_format():
    for token in PROVIDER_TOKENS:
        assert redact(f"use('{token}')") == f"use('{HIDDEN}')"
        assert redact_value({"note": f"with {token}."}) == {"note": f"with {HIDDEN}."}
    assert redact(f"https://{RANDOM}@git.invalid/a") == f"https://{HIDDEN}@git.invalid/a"
    assert redact(f"token: {RANDOM}") == f"token: {HIDDEN}"
    assert redact_value({f"hf_{RANDOM}".encode()}) == {HIDDEN.encode()}
    assert redact(f"https://conda.invalid/t/{RANDOM}/a") == f"https://conda.invalid/t/{HIDDEN}/a"
    assert redact("db://me@x.org:p@s/s#1@host/a") == f"db://me@x.org:{HIDDEN}@host/a"
    assert redact("password = 'two words, \\'quoted\\''") == f"password = '{HIDDEN}'"


@pytest.mark.parametrize("source", [*ORDINARY_SOURCE, "\n".join(ORDINARY_SOURCE)])
def test_ordinary_source_is_unchanged(source):
    assert redact(source) == source


def test_secret_environment_values_are_hidden(monkeypatch):
    secrets = {"MY_SERVICE_TOKEN": RANDOM, "PGPASSWORD": "postgres"}
    others = {"PWD": "/home/someone", "HF_TOKEN_PATH": "/run/token", "PAD_TOKEN": "padding_0"}
    for name, value in (secrets | others).items():
        monkeypatch.setenv(name, value)
    assert redact(f"use('x{RANDOM}', 'postgres')") == f"use('x{HIDDEN}', '{HIDDEN}')"
    assert redact_value([*others.values(), "postgresql"]) == [*others.values(), "postgresql"]


def test_params_are_hidden_by_name():
    ordinary = {"max_tokens": 512, "pad_token": "<pad>", "token": True, "api_key": None}
    ordinary |= {"tokenizer": "gpt2", "betas": (0.9, 0.99), "commit": "5db8ac5e" * 5}
    assert redact_value(ordinary) == ordinary
    params = {"db": {"password": 1234}, "api_keys": ["a", "b"], "dsn": "user=me password=abc"}
    assert redact_value(params) == {
        "db": {"password": HIDDEN},
        "api_keys": [HIDDEN, HIDDEN],
        "dsn": f"user=me password={HIDDEN}",
    }


def test_secret_param_is_hidden_elsewhere():
    assert redact_value({"copy": RANDOM, "token": RANDOM}) == {"copy": HIDDEN, "token": HIDDEN}
    assert redact(f"value = '{RANDOM}'") == f"value = '{HIDDEN}'"


def test_arguments_are_hidden():
    arguments = ["--password", "§", "--api-key=§", "--use-auth-token", "--lr", "0.1", "db.pwd=§"]
    assert redact_value([argument.replace("§", "abc") for argument in arguments]) == [
        argument.replace("§", HIDDEN) for argument in arguments
    ]


def test_output_logs_are_redacted():
    lines = [f"hf_{RANDOM}", *["an ordinary line"] * 20_000, f"password={RANDOM}"]
    limiter = OutputLimiter()
    limiter.limit_lines("", lines)
    limiter.close()
    DisplayLimiter().limit_data({"text/plain": "\n".join(lines)}, None)
    expected = [HIDDEN, *lines[1:-1], f"password={HIDDEN}"]
    assert [p.read_text().splitlines() for p in Path(".nbdist/logs").glob("[!.]*")] == [
        expected
    ] * 2


@pytest.mark.parametrize(
    "unit",
    ["a", " ", "token=", "://a:b", "sk-", "eyJ-", "'\\", "PRIVATE KEY-----", "login('", "pwd=.a"],
)
def test_repetitive_text_does_not_time_out(unit):
    """Quadratic time would exceed the test's timeout."""
    text = "password=x " + unit * (300_000 // len(unit))
    redact(text)
    redact_value({text: text})


@pytest.mark.slow
def test_many_secret_params_do_not_time_out():
    params = {f"password_{index}": f"value-{index:06}" for index in range(100_000)}
    assert redact_value(params) == dict.fromkeys(params, HIDDEN)
