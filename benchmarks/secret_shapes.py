"""Made-up secrets in the shapes of real ones. They are assembled when asked for, so that none is committed."""

import base64
import json
import string

ALNUM = string.ascii_letters + string.digits
URL_SAFE, BASE64, HEX = ALNUM + "-_", ALNUM + "+/", "0123456789abcdef"
# Where a secret that is known by its own shape may stand.
SURROUNDINGS = ("{}", "line one\n{}\nline three", "use {} for this.", "x = '{}'", "'one\\n{}\\n'", "\x1b[32m{}\x1b[0m")


def secret_shapes(random):
    """For each shape, a new secret and a text that holds it."""

    def made(length, alphabet=ALNUM):
        return "".join(random.choices(alphabet, k=length))

    def encoded(text):
        return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")

    key_line = "-----{} RSA PRIVATE " + "KEY-----"
    key_body = "\n".join(made(64, BASE64) for _ in range(6))
    jwt = [encoded(json.dumps(part)) for part in ({"alg": "HS256", "typ": "JWT"}, {"sub": made(12)})]
    by_shape = {
        "github": "ghp_" + made(36),
        "github fine-grained": f"github_pat_{made(22)}_{made(59)}",
        "gitlab": "glpat-" + made(20),
        "hugging face": "hf_" + made(34, string.ascii_letters),
        "openai": f"sk-proj-{made(74, URL_SAFE)}T3BlbkFJ{made(73, URL_SAFE)}a",
        "anthropic": f"sk-ant-api03-{made(93, URL_SAFE)}AA",
        "openrouter": "sk-or-v1-" + made(64, HEX),
        "groq": "gsk_" + made(52),
        "google": "AIza" + made(35),
        "aws key id": "AKIA" + made(16, string.ascii_uppercase + "234567"),
        "slack": f"xoxb-{made(12, string.digits)}-{made(12, string.digits)}-{made(24)}",
        "stripe": "sk_live_" + made(24),
        "npm": "npm_" + made(36),
        "sendgrid": f"SG.{made(22)}.{made(43)}",
        "digitalocean": "dop_v1_" + made(64, HEX),
        "databricks": "dapi" + made(32, HEX),
        "jwt": ".".join([*jwt, made(43)]),
    }
    by_context = {
        "private key": (key_body, f"{key_line.format('BEGIN')}\n{{}}\n{key_line.format('END')}"),
        "aws secret key": (made(40, BASE64), "aws_secret_access_key = {}"),
        "azure storage": (made(86, BASE64) + "==", "AccountName=store;AccountKey={};EndpointSuffix=core.windows.net"),
        "slack webhook": (made(24), f"https://hooks.slack.com/services/T{made(8, HEX).upper()}/B0123ABCD45/{{}}"),
        "bearer": (made(40), "curl -H 'Authorization: Bearer {}' localhost"),
        "basic": (encoded(f"app:{made(14)}"), "Authorization: Basic {}"),
        "database url": (made(18), "postgres://app:{}@db.internal:5432/main"),
        "api key in code": (made(32), 'client = Client(api_key="{}")'),
        "api key in environment": (made(40, HEX), "export WANDB_API_KEY={}"),
        "password in yaml": (made(12) + "!7", "db:\n  password: {}\n"),
        "password in json": (made(14), '{{"user": "app", "password": "{}"}}'),
        "token as a flag": (made(32), "deploy --token {} --yes"),
        "key in a url": (made(32), "GET https://maps.internal/v1?key={}&q=1"),
    }
    placed = {name: (secret, random.choice(SURROUNDINGS)) for name, secret in by_shape.items()} | by_context
    return {name: (secret, text.format(secret)) for name, (secret, text) in placed.items()}
