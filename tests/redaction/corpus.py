"""Forms of secrets, and look-alikes that must stay. Every fake secret contains `CANARY`."""

CANARY = "FAKE"
PASSWORD = "FAKE0example1FAKE"


def _split_lines(text):
    """Return one item for each line, in which `¶` stands for a line break."""
    return [line.replace("¶", "\n") for line in text.strip().splitlines()]


# `§` stands for the secret.
TEMPLATES = _split_lines(r"""
train.py --token § --lr 1
train.py --hf-token=§ --lr 1
train.py --db.password '§ §' --lr 1
train.py -wandb_key "§" x
HF_TOKEN=§ python train.py
export AWS_SECRET_ACCESS_KEY="§"
OPENAI_API_KEY_PROD=§
MY_SERVICE_TOKEN=§
A=1¶DB_PASS=§¶B=2
os.environ["HF_TOKEN"] = "§"
Command '['deploy', '--token', '§']' returned non-zero exit status 1.
Command '['env', 'API_KEY=§', 'x']' died
curl -H 'Authorization: Bearer §' https://example.org
curl -H "X-Api-Key: §" https://example.org
curl -s -u me:§ https://example.org
['curl', '--user', 'me:§']
mysql -h db -p§ runs
sshpass -p § ssh node
docker login -u me -p § registry
redis-cli -h cache -a §
Authorization: Basic §
Authorization:Bearer §
proxy-authorization: Digest username="me", response=§
sent Bearer § to the hub
Cookie: theme=dark; sid=§; lang=en
GET / HTTP/1.1¶PRIVATE-TOKEN: §¶Host: x
[('Authorization', 'Basic §'), ('Accept', 'x')]
[(b'x-api-key', b'§')]
{"api_key": "§", "lr": 1}
{"apiKey":"§","lr":1}
{"password": "§\"§ §"}
{"api_keys": ["§", "§"], "lr": 1}
{"credentials": {"user": "me", "phrase": "§"}}
{"body": "{\"client_secret\": \"§\"}"}
{"name": "WANDB_API_KEY", "value": "§"}
{"value": "§", "name": "WANDB_API_KEY"}
{"password": "§ §
{'token': b'§'}
Name=DB_PASSWORD,Value=§
EnvVar(name='HF_TOKEN', value='§')
Settings(lr=0.1, api_key='§', seed=1)
Settings(password=SecretStr('§'))
Session(auth=('me', '§'))
password: § §¶lr: 1
db:¶  password: "§"¶  host: x
password: |¶  §¶  §¶lr: 1
api_keys:¶- §¶- §¶lr: 1
credentials:¶  user: me¶  phrase: §¶lr: 1
env:¶- name: HF_TOKEN¶  value: §
'lr: 1\ntoken: §\nseed: 2'
[db]¶password = § §¶host = x
api_key = '''§¶§'''
:api_key => "§"
<db><password>§</password></db>
Server=db;Uid=me;Pwd=§;Encrypt=yes
AccountName=x;AccountKey=§==;EndpointSuffix=x
host=db password=§ user=me
token=§,password: §
postgresql://app:§@db/runs
postgresql://app:§@§@db/runs
s3://id:§/§@bucket/key
smtp://me@example.org:§@mail:25
https://§§@github.com/org/repo.git
https://§§:x-oauth-basic@github.com/org/repo.git
{"url": "https:\/\/me:§@host"}
app:§@tcp(db:3306)/runs
app:§@db:5432/runs
https://host/data?access_token=§&page=2
https://host/data?X-Amz-Credential=§&X-Amz-Signature=§
https://host/data?sv=1&sig=§&sp=r
https://host/data?key=§
https://host/callback#id_token=§
https://host/?next=%2Fdata%3Ftoken%3D§%26page%3D2
https://hooks.slack.com/services/T0/B0/§
HTTPSConnectionPool(host='hooks.slack.com', port=443): Max retries exceeded with url: /services/T0123AB/B0123AB/§
HTTPSConnectionPool(host='api.telegram.org', port=443): Max retries exceeded with url: /bot123456:§§/getMe
HTTPSConnectionPool(host='discord.com', port=443): Max retries exceeded with url: /api/webhooks/123456789012345678/§
https://open.feishu.cn/open-apis/bot/v2/hook/§
jdbc:oracle:thin:scott/§@db:1521/orcl
Incorrect API key provided: §.
train.py --password §,a=§;b=§&c:§ --lr 1
DB_PASSWORD=§,a=§ python train.py
Server=db;Pwd=§,a=§;Encrypt=yes
password=§,api_key='§ §'
set `password=§` first
wandb.login(key='§')
train.py --password '§'"'"'§ §' --lr 1
1 validation error¶api_key¶  String is too short [type=string_too_short, input_value='§', input_type=str]
401 Client Error: invalid token: §
Incorrect API key: §
the API key § has expired
login failed with password '§'
app:§@db/runs
dsn=app:§@§@db.example.org/runs
app:§@10.0.0.5/runs
CREATE USER 'app'@'%' IDENTIFIED BY '§ §''§';
ALTER USER app IDENTIFIED WITH caching_sha2_password BY "§"
create user app¶  identified by §;
GRANT ALL ON runs.* TO app IDENTIFIED BY PASSWORD '§'
CREATE ROLE app LOGIN PASSWORD '§ §' VALID UNTIL 'infinity'
ALTER ROLE app PASSWORD E'§'
SET PASSWORD FOR app = '§'
SELECT PASSWORD('§')
wandb_api=§
password=§,key=§
train.py --password §;monkey:§&api=§ --lr 1
password=§,Authorization:Bearer §
password=§,api_keys=[§, §]
machine api.wandb.ai login user password §
-----BEGIN RSA PRIVATE KEY-----¶§¶§¶-----END RSA PRIVATE KEY-----
"-----BEGIN PRIVATE KEY-----\n§\n§
""")

# Put together here, so that no scanner takes this file for a leak.
_RANDOM_PART = "FAKE0fake1" * 4
_TOKEN_PREFIXES = "hf_ ghp_ github_pat_ glpat- sk- sk-proj- sk-ant-api03- sk_live_ xoxb- AIza ya29. npm_ pypi-AgE gsk_"
VENDOR_TOKENS = [
    *(prefix + _RANDOM_PART for prefix in _TOKEN_PREFIXES.split()),
    "AKIA" + CANARY * 4,
    ".".join(["eyJ" + _RANDOM_PART, _RANDOM_PART, _RANDOM_PART]),
]

SECRET_TEXTS = [
    *(template.replace("§", PASSWORD) for template in TEMPLATES),
    *VENDOR_TOKENS,
    *(context.format(VENDOR_TOKENS[0]) for context in ("loss/{}", "run_{}", r"'a\n{}'", "a%20{}")),
]

SECRET_VALUES = [
    [{"name": "WANDB_API_KEY", "value": PASSWORD}],
    {"Value": PASSWORD, "Key": "db_password"},
    {"ParameterKey": "DbPassword", "ParameterValue": PASSWORD},
    [("Authorization", f"Basic {PASSWORD}"), ("Accept", "text/plain")],
    ["HF_TOKEN", PASSWORD],
    ["train.py", "--password", f"{PASSWORD} {PASSWORD}"],
    ["train.py", f"--password={PASSWORD} {PASSWORD}"],
    ["LANG=C", f"DB_PASSWORD={PASSWORD} {PASSWORD}"],
    ["curl", "-u", f"me:{PASSWORD}"],
    ["mysql", f"-p{PASSWORD}"],
    ["wandb", "login", PASSWORD],
    {"headers": {"X-Auth-Token": PASSWORD, "Cookie": f"sid={PASSWORD}"}},
    {"auth": ("me", PASSWORD)},
    {"credentials": {"phrase": PASSWORD}},
    {"target_token": PASSWORD},
    {"wandb": {"key": PASSWORD}},
    {"tokens": {"hub": PASSWORD}},
    {"openaiApi": PASSWORD, "secret_decoder": PASSWORD, "secret_decoder_password": "FAKE"},
    {"secret_key_base": "FAKE", "client_secret_prod": "FAKE", "token": "FAKE"},
    {"STRIPE_KEY": PASSWORD},
    {"neo4j_pass": "FAKE-pw1", "snowflake_pwd": "FAKE", "session_key": PASSWORD},
    {"data": "https://example.org/ds/abc?key=FAKE0fake1"},
    {f"postgresql://app:{PASSWORD}@db": 1},
]

ORDINARY_TEXTS = _split_lines(r"""
target_token="Paris"
target_token: Paris
{"pad_token": "[PAD]", "eos_token": "</s>", "bot_token": "<bot>", "max_tokens": 512}
AddedToken(token='<s>', lstrip=False)
Config(tokenizer='gpt2', sort_key='length', hub_token=None, use_auth_token=True)
train.py --max_tokens 512 --tokenizer gpt2 --token-file t --no-auth data -p 8080
train/tokens_per_second
model.embed_tokens.weight
encoder.layer.0.attention.self.key.weight
val/pass@1
val:recall@10/macro
secret_loss=0.25, token_accuracy: 0.9, pass=3
num_key_value_heads=8 key=input_ids
cache_key=9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
commit 55fc938a1b2c3d4e5f60718293a4b5c6d7e8f901
llama_hf_55fc938a1b2c3d4e5f60718293a4b5c6d7e8f901
123e4567-e89b-12d3-a456-426614174000
/data/sk-learn-Digits-normalised-v2/task-Summarisation2024Final/secrets.py:12
s3://bucket/keys/train.parquet?versionId=3&key=train
http://host:8080/users/me@example.org
http://[::1]:8470/a@b
ssh://git@github.com/org/repo.git@v1
git@github.com:org/repo.git
hf://datasets/org/name@main/train
abfss://container@account.dfs.core.windows.net/data
docker://ubuntu:22.04@sha256:9f86d081884c7d659a2feaa0c55ad015
arn:aws:secretsmanager:us-east-1:123:secret:prod
PWD=/home/me/project
token_url=https://example.org/oauth
signature=serving_default
void at::native::sort_key::launch<float>(int)
KeyError: 'token'
/run/secrets/token: Permission denied
NoCredentialsError: Unable to locate credentials
InvalidPassword: password authentication failed for user "me"
cannot read secrets.yaml: No such file or directory
token 'Paris' is not in the vocabulary
HF_TOKEN is not set
error in the forward pass: shapes differ
unknown token: Paris
tile_global_token=TILE_GLOBAL
no API key: set WANDB_API_KEY first
the bearer of bad news forgot the password again
if token == "the": pass
['token', 'label']
Token is required (`token=True`), but no token found. Log in, or pass `token=<your_token>`
Could not load credentials: file not found
Missing key: reconstruction_head_2
GET /services/Training/Batch/status
target_token=Paris,lr=0.1
git@host:org/repo
registry.example.org/team/image:v1@sha256:9f86d081884c7d659a2feaa0c55ad015
contact:me@example.org mailto:me@example.org/subject
val:ndcg@k/macro hf:c4@main/train val:mAP@IoU/50 test:acc@top5/mean checkpoint:step@best/model.pt
rows are identified by 'id'
CREATE USER app IDENTIFIED BY RANDOM PASSWORD
Pooler(token="cls", secret_decoder="mlp", model_key="Llama3Instruct8BChatHF")
wandb_api=https://api.wandb.ai api=v2
Token: {token}¶Label: {label}
-----BEGIN PUBLIC KEY-----¶MFkw¶-----END PUBLIC KEY-----
""")

ORDINARY_CONFIG = {
    "target_token": "Paris",
    "answer_token": " New York",
    "source_token": "▁the",
    "label_token": "東京",
    "pooling_token": "first_subword",
    "user_token": "<|user|>",
    "sort_key": "length",
    "key": "shards/9f86d081884c7d659a2f.tar",
    "dataset_key": "9f86d081884c7d659a2feaa0c55ad015",
    "tokens": {"pad": "<pad>", "answer": "Paris"},
    "monitor_key": "val/loss",
    "cache_key": "Zm9vYmFyMTIzNDU2Nzg5MGFiY2RlZg",
    "revision": "55fc938a1b2c3d4e5f60718293a4b5c6d7e8f901",
    "secret_loss_weight": 1,
    "columns": ["token", "label"],
    "special": ["eos_token", "pad_token"],
    "required": ["api_key", "api_secret"],
    "env": [{"name": "OMP_NUM_THREADS", "value": "4"}, {"name": "max_tokens", "value": 512}],
    "secretKeyRef": {"name": "hub", "key": "read"},
    "argv": ["docker", "run", "-p", "80:80", "-u", "1000:1000", "image"],
    "secrets": [],
    "monitor": {"key": "val/reconstruction_l2"},
    "session_key": "SessionId",
    "client_key": "client_id",
    "src_lang_token": "eng_Latn",
    "auth": "none",
    "token": "EOS",
    "secret_decoder": {"depth": 4, "width": 256},
    "secret_encoder_arch": "resnet50",
    "model_key": "Mixtral8x7BInstructV01",
    "chat_api": "completions",
    "classes": [["pass", "fail"], ["token", "POS"], ["auth", "billing"]],
    "label2id": {"O": 0, "B-PASSWORD": 1},
}
