"""What is masked, and what stays readable. Tokens are put together, so that no scanner reports a leak."""

import random
import string

import pytest

from composer_loopprof.masking import LONGEST_LINE, masked_line, masked_name, masked_text

LETTERS_AND_DIGITS = string.ascii_letters + string.digits


def drawn(length, alphabet=LETTERS_AND_DIGITS, seed=0):
    return "".join(random.Random(seed).choices(alphabet, k=length))


# Each is the start that names the format, and the secret part.
KNOWN_FORMATS = {
    "Hugging Face": ("hf" + "_", drawn(34, string.ascii_letters)),
    "OpenAI": ("sk" + "-", "a" * 48),
    "OpenAI project": ("sk" + "-proj-", "readable-" * 6),
    "Anthropic": ("sk" + "-ant-api03-", drawn(90, LETTERS_AND_DIGITS + "-_")),
    "GitHub": ("ghp" + "_", drawn(36)),
    "GitHub fine-grained": ("github" + "_pat_", drawn(22) + "_" + drawn(59, seed=1)),
    "GitLab": ("glpat" + "-", "abcde_fghij-klmno_pq"),
    "AWS key id": ("AK" + "IA", "EXAMPLEOFANIDHERE"),
    "Google": ("AI" + "za", drawn(35, LETTERS_AND_DIGITS + "-_")),
    "Slack": ("xox" + "b-", "1234567890-1234567890-" + drawn(24)),
    "Slack webhook": ("https://hooks." + "slack.com/services/", "T00000000/B00000000/" + "X" * 24),
    "JWT": ("ey" + "J", ".".join(drawn(length, seed=length) for length in (33, 60, 43))),
    "Bearer": ("Bear" + "er ", "opensesame"),
    "password in a URL": ("postgres://bob:", "open/se@same" + "@db:5432/runs"),
    "password in a chain of URLs": ("zip://a::ftp://bob:", "opensesame" + "@host/a.zip"),
    "signed URL": ("https://host/data.tar?", "sv=2024&sig=opensesame"),
}
FORMATS = KNOWN_FORMATS | {
    "W&B": ("", drawn(40, "0123456789abcdef")),
    "AWS secret": ("", drawn(13) + "/" + drawn(7, seed=1) + "+" + drawn(18, seed=2)),
    "UUID": ("", "-".join(drawn(length, "0123456789abcdef", length) for length in (8, 4, 4, 4, 12))),
    "unknown": ("", drawn(32)),
}


def shows(secret, text):
    secret = secret.rpartition("@")[0] or secret
    return any(secret[at : at + 8] in text for at in range(max(1, len(secret) - 7)))


@pytest.mark.parametrize(("start", "secret"), FORMATS.values(), ids=FORMATS)
def test_a_token_is_masked_wherever_it_stands(start, secret):
    for line in ('post(loss, "@")', "post(loss)  # was @", 'run(f"curl {x} @")', '@""".format(load())'):
        masked = masked_line(line.replace("@", start + secret))
        assert not shows(secret, masked) and "***" in masked
    assert not shows(secret, masked_text(f"401 for {start}{secret} (try again)"))


@pytest.mark.parametrize(("start", "secret"), KNOWN_FORMATS.values(), ids=KNOWN_FORMATS)
def test_a_name_loses_its_credentials(start, secret):
    assert not shows(secret, masked := masked_name(f"fetch {start}{secret}")) and masked.startswith("fetch ")


@pytest.mark.parametrize(("start", "secret"), FORMATS.values(), ids=FORMATS)
def test_no_part_of_a_token_is_left_where_a_long_line_is_cut(start, secret):
    for padding in range(50, 100):
        for line in (
            f'post({"x," * padding} "{start}{secret}")',
            f"post({'x,' * padding}) # {start}{secret}",
        ):
            for text in (line, line[:LONGEST_LINE]):  # earlier releases recorded the second
                assert secret[:6] not in (masked := masked_line(text)) and len(masked) <= LONGEST_LINE


@pytest.mark.parametrize("alphabet", [LETTERS_AND_DIGITS + "+/", LETTERS_AND_DIGITS, "0123456789abcdef"])
def test_nearly_all_random_keys_are_masked(alphabet):
    keys = [drawn(40, alphabet, seed) for seed in range(1000)]
    assert sum(key[10:30] in masked_text(key) for key in keys) <= 5


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        (
            'connect(user="bob", password="sesame", db="runs")',
            'connect(user="bob", password="***", db="runs")',
        ),
        ("dbPassword: str = 'open sesame'", "dbPassword: str = '***'"),
        ('user, passwd = "bob", b"sesame"', 'user, passwd = "***", b"***"'),
        (
            'get(url, headers={"X-Api-Key": "sesame", "a": "b"})',
            'get(url, headers={"X-Api-Key": "***", "a": "b"})',
        ),
        ('os.environ["HF_TOKEN"] = "sesame"', 'os.environ["HF_TOKEN"] = "***"'),
        ('f(os.getenv("DB_PASS", "sesame"), "b")', 'f(os.getenv("DB_PASS", "***"), "b")'),
        ('add_argument("--token", default="sesame")', 'add_argument("--token", default="***")'),
        ('ftp.login("bob", "sesame")', 'ftp.login("***", "***")'),
        ('wandb.login(key="sesame")', 'wandb.login(key="***")'),
        ('get(url, auth=("bob", "sesame"), a="b")', 'get(url, auth=("***", "***"), a="b")'),
        ('Client(key="sesame123")', 'Client(key="***")'),
        ('FTP("host", "bob", "Sesame#2024")', 'FTP("host", "bob", "***")'),
        ('post(token=f"{prefix}sesame")', 'post(token=f"***")'),
        ('post(token="ses" + "ame")  # or sesame', 'post(token="***" + "***")  # ***'),
        ('post(password="open \\" sesame")', 'post(password="***")'),
        ('connect(f"host={host} password=sesame")', 'connect(f"host={host} password=***")'),
        ('send("{\\"token\\": \\"sesame\\"}")', 'send("{\\"token\\": ***}")'),
        ('system("upload --api-key sesame a.pt")', 'system("upload --api-key *** a.pt")'),
        ('system("curl -u bob:sesame host")', 'system("curl -u bob:*** host")'),
        ('system("sshpass -p sesame ssh host")', 'system("sshpass -p *** ssh host")'),
        ('clone("https://sesame@host/a.git")', 'clone("https://***@host/a.git")'),
        ('token = fetch("a", password="sesame")', 'token = fetch("a", password="***")'),
        ('token = getenv("HF_TOKEN", "sesame")', 'token = getenv("HF_TOKEN", "***")'),
        ("sync()  # my token is sesame99", "sync()  # my token is ***"),
        ("sync()  # the password is open sesame", "sync()  # the password ***"),
        ('sync()  # post(token="sesame")', "sync()  # post(token=***)"),
        ("L['self'].secret == 'sesame'", "L['self'].secret == '***'"),
        ('load("ftp://bob:sesame@host/a")', 'load("ftp://bob:***@host/a")'),
        ('login(\n    "bob",\n    "sesame", slow(),', '"***", slow(),'),
        ('post(\n    password="a",\n    name="loss",', 'name="loss",'),
        ('send(f"""\n    user: bob\n    password: sesame {slow()}', "password: *** {slow()}"),
        ('secret = f"""\n    sesame {slow()}', "***"),
    ],
)
def test_a_value_is_masked_for_its_name(line, masked):
    assert masked_line(line) == masked
    assert "sesame" not in masked_line(masked)


@pytest.mark.parametrize(
    "line",
    [
        'loss = criterion(model(batch["input_ids"]), batch["labels"])  # one token at a time',
        'tokens = tokenizer(text, padding="max_length", return_tensors="pt")',
        'tokenizer.add_special_tokens({"pad_token": "[PAD]", "eos_token": "end"})',
        'Tokenizer(pad_token="<pad>", token="<|endoftext|>")',
        'Qwen2VLForConditionalGeneration.from_pretrained("Qwen/Qwen2.5-VL-72B-Instruct-AWQ", token=token)',
        'Wav2Vec2ForSequenceClassification.from_pretrained("mistralai/Mixtral-8x7B-Instruct-v0.1")',
        'create_model("laion/CLIP-ViT-bigG-14-laion2B-39B-b160k", "resnext101_32x8d")',
        'hf_hub_download(repo, "model-00001-of-00004.safetensors", token=os.environ["HF_TOKEN"])',
        'torch.save(state, f"/scratch/task-runs/20261226T125138112849/step_{step:09d}.pt")',
        'load("s3://bucket/a:b@c", "http://localhost:8080/a@b", "abfs://data@account.dfs.core.windows.net")',
        'get(url, headers={"Authorization": f"Bearer {token}"})',
        'best = max(rows, key=itemgetter("top1_accuracy")); log(key="val/loss", author="bob")',
        'query, key, value = rearrange(x, "b n (h d) -> b h n d").chunk(3)',
        'for token in tokens: counts[token.lower()] += len("abc")',
        'with timer("forward_pass", "cuda"): torch.nn.functional.scaled_dot_product_attention(q, k, v)',
        'token = sample(self.first_pass(x, "mean"), "greedy").to("cuda")',
        'save("/runs/max_token=512/a.pt")',
        "tensor 'L['x']' size mismatch at index 0. expected 2, actual 3",
    ],
)
def test_ordinary_code_stays_as_it_is(line):
    assert masked_line(line) == line


def test_a_path_keeps_its_plain_folders():
    assert masked_text(f"/data/runs/{drawn(40, '0123456789abcdef')}/model.pt") == "/data/runs/***/model.pt"


@pytest.mark.parametrize(
    "piece",
    ["a", "aB3", "a-", "a/", " ", "://", "://a:", "?a", '"', "'\\", "#", "(", "token", "key=", "--", "eyJ"],
)
def test_a_huge_text_is_no_trouble(piece):
    """A pattern that takes quadratic time would need minutes for each of these."""
    text = piece * (100_000 // len(piece))
    assert masked_text(f"{text} password=sesame").endswith("***")
    assert masked_line(f'f("""{text}\n""", password="sesame")').endswith('"***")')
    assert len(masked_line(f"{text}\n{text}")) <= LONGEST_LINE
