"""Lists the cues: the words and programs that tell what a value near them is. `nearby.py` has the rule."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from tracemill.release.redaction.policy import PLACEHOLDER


class Reach(NamedTuple):
    """How near a cue must stand to count, in words, for each shape of value."""

    random: int = 0
    digest: int = 0
    chosen: int = 0
    plain: int = 0


PASSWORD, SECRET = Reach(16, 10, 10, 1), Reach(16, 10, 2, 1)
# Programs and subcommands that take a password without naming it.
PROGRAMS = (
    "mysql(dump|admin|i)? mariadb mongo(sh|dump|restore)? sqlcmd sqlplus cqlsh bcp expdp impdp pdo sshpass psexec "
    "ldap(search|add|modify) smbclient rabbitmqctl mosquitto snmp(walk|get) ipmitool nmcli useradd adduser usermod "
    "lftp xfreerdp rdesktop rclone plink cmdkey unrar unzip cryptsetup keytool keygen bcrypt sequelize "
    "htpasswd influx isql beeline schtasks qpdf"
)
# The start of a command line: after a prompt, a script, an interpreter, or a program with subcommands or flags.
COMMAND = (
    r"(?:^\s*|[$>#`] ?|&& |: \W?)(?:sudo )?(?:\.{0,2}/[\w./-]+ |(?:python3?|node|bash|sh|ruby|npx|java|php|go run) "
    r"|[a-z][\w.-]*(?: [a-z][\w:.-]*){0,3} --?[A-Za-z])|^\$ [a-z]|^[a-z]+-[a-z]+ "
)
# Subcommands that set a program up, and the usual flag for a token.
SETS_UP = r"(?:config|configure|setup|init|register|activate|enroll|install|alias set) | -t "
# Each key is a list of expressions for one word, with spaces between them.
_CUES = {
    r"\w*(assw(or)?d|passphrase|passcode)\w* \w*pwd (db|root|admin|user|new|bind|my)?pw psk creds? credentials? "
    r"(db|store|key|ssh|smtp|ftp|mail|user|admin|root|pg|my|new|require|proxy|bind|wifi|sql|\w+store)pass "
    "pass(in|out) identified masterauth authtok": PASSWORD,
    r"\w*secrets? \w*token (api|access|auth|app|license|master|private|secret|preshared)keys? appid bearer pat "
    r"o?auth authori[sz]ation authenticat(e|ion|or) jwt hmac totp otp unseal": SECRET,
    "log[io]n signin": Reach(12, 4, 6),
    "pass pin phrase community unlock": Reach(8, 2, 2, 1),
    "keys?": Reach(10, 5),
    r"user(name)? \w*admin root account sa postgres": Reach(4, 0, 3),
    "sessionid sid cookies? salt pepper licen[cs]e dsn fernet encrypt signing ak sk": Reach(6, 2),
    "tokens auths api client sdk sign(ing|er)? (en|de)crypt(ion)? cipher aes connect(ion)? "
    "jdbc keystore wifi wpa secure protected private access code session webhook bot sudo redis vault basic": Reach(6),
    PROGRAMS: Reach(16, 0, 16),
}
_CUE_PATTERNS = [(re.compile(words.replace(" ", "|")), reach) for words, reach in _CUES.items()]

# Other languages, and what is written as several words.
SAME_AS = {
    "password": "密码|解锁|提取码|密碼|口令|sudo -S|パスワード"
    "|비밀번호|[Пп]арол|[Pp]asswort|[Kk]ennwort|[Cc]ontraseña|[Ss]enha|[Mm]ot de passe|[Ww]achtwoord|[Hh]asło",
    "secret": "[密秘私][钥鑰匙]|金鑰|令牌|凭[证据]|授权码|激活码|鉴权|认证|トークン|キー|[Тт]окен|[Кк]люч"
    "|(?i:(?:api|access|license|master|private|signing|encryption|subscription)[ _-]?key)",
    "login": "登[录陆入]|(?i:(?:log|sign)(?:g?ed|g?ing)?[ -][io]n(?![a-z]))|net use(?!r)|get in",
    "user": r"[账帐][号户]|用户名?|管理员|@example\.(?:com|org|net)|(?<!\S)-[uU] ",
    "wifi": "Wi-?Fi",
    "id": "编号|哈希|提交|版本|公钥",
    # Another value counts as one word, before and after it is redacted.
    "other": rf"{PLACEHOLDER}|(?<![A-Za-z0-9+/])(?=[A-Za-z+/]*+\d)[A-Za-z0-9+/]{{20,}}",
}
_WORD = re.compile(
    "|".join([*(f"(?P<{word}>{same})" for word, same in SAME_AS.items()), "[A-Z]?[a-z]+|[A-Z]+(?![a-z])"])
)
# Words that stand between a label and its value, and do not count towards a cue's reach.
_FILLERS = frozenset(
    "a an the my our your is are was be to as now here it s b f r value val default string str text data const char "
    "or new env set equals cdata android final".split()
)

# A value right after one of these is no secret, whatever else is near.
HARMLESS = frozenset(
    "id ids uuid guid sha md hash digest checksum commit revision rev version fingerprint thumbprint etag integrity "
    "build trace request nonce signature file path dir image container branch serial pubkey certificate arn index "
    "tree parent model class def define typedef struct void import h cursor job checkout head doc show".split()
)
# Before `key` or `token`, these make it harmless.
HARMLESS_KINDS = frozenset(
    "public pub host cache primary foreign partition sort row object task group dedup idempotency gpg recv page "
    "next continuation cursor socket ws".split()
)


@cache
def any_cue(shape: str) -> str:
    """Returns an expression for Polars that matches at least wherever a cue for this shape stands."""
    words = "|".join(words for words, reach in _CUES.items() if getattr(reach, shape)).replace(" ", "|")
    others = "|".join(same for word, same in SAME_AS.items() if getattr(reach_of(word), shape))
    # Polars knows no look-around. A word may start anywhere, as in camel case.
    words = re.sub(r"(?<![^|(])\\w[*+]", "", words).replace(r"\w", "[a-z]")
    others = re.sub(r"\(\?<?![^)]*\)", "", others).replace("[ ", r"[\s").replace(" ", r"\s")
    return rf"(?i-u:{words})(?:[^a-z]|$)|{others}"


@lru_cache(1 << 12)
def words_of(text: str) -> tuple[str, ...]:
    """Returns the words of a text in small letters, less fillers. `dbPassword` and `DB_PASSWORD` are two words each."""
    words = (word.lastgroup or word[0].lower() for word in _WORD.finditer(" ".join(text.split()) + " "))
    return tuple(word for word in words if word not in _FILLERS)


@lru_cache(1 << 14)
def reach_of(word: str) -> Reach:
    """Returns a word's reach, which is all zeros unless it is a cue."""
    return next((reach for pattern, reach in _CUE_PATTERNS if pattern.fullmatch(word)), Reach())


@lru_cache(1 << 12)
def names_a_secret(label: str) -> bool:
    """Tells whether a label, such as the head of a column or a key of JSON, says that its value is a secret."""
    words = words_of(label)
    named = any(reach_of(word) in (PASSWORD, SECRET) or word in ("key", "pass", "pin") for word in words)
    return named and not is_harmless(words)


def is_harmless(words: tuple[str, ...]) -> bool:
    """Tells whether these words end in a label such as `commit` or `public key`."""
    kind, last = ("", "", *words)[-2:]
    if last in ("key", "keys", "token"):
        return kind in HARMLESS_KINDS
    # Not so in `secret_id`, nor in "the token for this build".
    links = [at for at, word in enumerate(words) if word in ("for", "of", "on", "in")]
    owned = links and any(reach_of(word).digest > 4 for word in words[max(0, links[-1] - 3) : links[-1]])
    is_secret_id = last == "id" and kind in ("secret", "session")
    return last in HARMLESS and not owned and not is_secret_id
