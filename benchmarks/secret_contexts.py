"""Everyday places for a secret that has no shape of its own. § stands for a value of the kind named.

A model wrote them, and those in `session_contexts.txt`. The rules were written with all of them in view, so they show
coverage. To measure recall, write new ones and give them to `redaction.py --contexts`.
"""

import base64
import re
import string
import uuid
from pathlib import Path

from secret_shapes import ALNUM, HEX

WORDS = "Maple Harbor Otter Winter Copper Falcon Garden Rocket Violet Summit Pepper Lantern".split()


def made_value(kind, random):
    def made(length, alphabet=ALNUM):
        return "".join(random.choices(alphabet, k=length))

    return {
        "password": made(random.randint(12, 18)),
        "symbols": made(2) + made(random.randint(8, 14), ALNUM + "!#%*+-_^" * 2) + made(2),
        "chosen": "".join(random.sample(WORDS, random.randint(1, 2)))
        + made(4, "0123456789")
        + random.choice(["", "!"]),
        "small": random.choice(WORDS).lower() + made(random.randint(2, 4), string.digits),
        "uuid": str(uuid.UUID(bytes=random.randbytes(16))),
        "token": made(random.randint(24, 40)),
        "hex": made(random.choice([32, 40]), HEX),
        "base64": base64.b64encode(random.randbytes(random.choice([30, 32]))).decode(),
    }[kind]


def read_contexts(path):
    """Returns each line of a file such as `session_contexts.txt` with each kind of value that its mark stands for."""
    kinds = {"P": ("small", "chosen", "password"), "K": ("token",), "H": ("hex",), "B": ("base64",), "U": ("uuid",)}
    lines = [line for line in Path(path).read_text(encoding="utf-8").splitlines() if line and not line.startswith("# ")]
    marks = [(line.replace("\\n", "\n"), re.search("<([PKHBU])>", line)) for line in lines]
    return [(kind, line.replace(mark[0], "§")) for line, mark in marks for kind in kinds[mark[1]]]


CONTEXTS = [
    *read_contexts(Path(__file__).with_name("session_contexts.txt")),
    # Commands
    ("password", "rabbitmqctl add_user worker §"),
    ("password", "kubectl create secret generic db --from-literal=pass=§"),
    ("token", "ngrok config add-authtoken §"),
    ("token", "npm config set //npm.example.com/:_authToken §"),
    ("password", "zip -P § backup.zip notes.txt"),
    ("token", 'gh secret set DEPLOY_KEY --body "§"'),
    ("symbols", "$pw = ConvertTo-SecureString '§' -AsPlainText -Force"),
    ("password", "openssl pkcs12 -export -in cert.pem -out cert.p12 -passout pass:§"),
    ("password", "az login --service-principal -u 4f1c-app -p § --tenant corp"),
    ("password", "htpasswd -b /etc/nginx/.htpasswd alice §"),
    ("symbols", "curl -u admin:'§' https://grafana.example.com/api/health"),
    ("password", "sqlcmd -S localhost -U sa -P '§' -Q 'SELECT 1'"),
    ("token", "twine upload -u __token__ -p § dist/*"),
    ("token", "kubectl config set-credentials ci --token=§"),
    ("password", "keytool -list -keystore release.jks -storepass §"),
    ("password", "gpg --batch --passphrase § -d vault.gpg"),
    ("token", "gitlab-runner register --url https://git.example.com --registration-token §"),
    ("token", 'setx SERVICE_API_KEY "§"'),
    # Credential files
    ("password", "<server>\n  <id>nexus</id>\n  <username>ci</username>\n  <password>§</password>\n</server>"),
    ("token", 'credentials "app.terraform.io" {\n  token = "§"\n}'),
    ("password", "machine api.example.com\n  login alice\n  password §"),
    ("password", "bind 0.0.0.0\nrequirepass §"),
    ("base64", "DefaultEndpointsProtocol=https;AccountName=logs;AccountKey=§;EndpointSuffix=core.windows.net"),
    ("token", "[pypi]\nusername = __token__\npassword = §"),
    ("password", "https://alice:§@git.example.com"),
    ("token", "github.com:\n    user: alice\n    oauth_token: §"),
    ("hex", "---\n:rubygems_api_key: §"),
    ("password", 'network={\n  ssid="Office"\n  psk="§"\n}'),
    # Code and configuration
    ("token", '{"ParameterKey": "MasterUserPassword", "ParameterValue": "§"}'),
    ("token", 'const token = process.env.BOT_TOKEN ?? "§"'),
    ("password", 'local db_pass = "§" -- staging'),
    ("token", 'api_key: SecretStr = Field(default="§")'),
    ("hex", "fetch(`https://api.example.com/v1/weather?q=Oslo&appid=§`)"),
    ("token", 'private static final String API_SECRET = "§";'),
    ("password", "CREATE USER app WITH ENCRYPTED PASSWORD '§';"),
    ("token", 'app.config["SECRET_KEY"] = "§"'),
    ("symbols", "ALTER USER 'root'@'localhost' IDENTIFIED BY '§';"),
    ("token", 'Sys.setenv(SERVICE_TOKEN = "§")'),
    ("token", "jwt.sign(payload, '§', { expiresIn: '1h' })"),
    ("token", 'apiKey := "§"'),
    ("password", "await page.fill('#password', '§');"),
    ("password", 'server.login("reports@example.com", "§")'),
    ("token", "const secret = process.env.JWT_SECRET || '§';"),
    ("password", '- name: DB_PASSWORD\n  value: "§"'),
    ("password", "password = os.getenv('DB_PASSWORD') or '§'"),
    ("password", "Server=db;Database=shop;User Id=sa;Pwd=§;"),
    ("password", '<property name="hibernate.connection.password">§</property>'),
    ("password", "'password' => env('DB_PASSWORD', '§'),"),
    # Tables
    ("hex", "   user        access_token\n0  alice  §"),
    ("password", "host\tuser\tpasswd\ndb1\troot\t§"),
    ("password", "INSERT INTO accounts (name, password) VALUES ('ops', '§');"),
    ("token", "Key                Value\n---                -----\ntoken              §\ntoken_duration     768h"),
    (
        "token",
        "┌─────────┬──────────────┐\n│ Client  │ Client secret │\n├─────────┼──────────────┤\n│ web     │ § │\n└─────────┴──────────────┘",
    ),
    ("token", "NAME      SECRET                             AGE\nwebhook   §   3d"),
    ("password", "| 用户名 | 密码 |\n|---|---|\n| admin | § |"),
    # Sentences
    ("token", "Your new access token (shown only once):\n  §"),
    ("password", "The root password is § if you need it."),
    ("chosen", "I changed the admin password to §, try again."),
    ("chosen", "You can log in with alice / § on the dashboard."),
    ("password", "A temporary password was generated for root@localhost: §"),
    ("symbols", 'The passphrase for the backup is "§".'),
    ("password", "Credentials for the test box are deploy:§"),
    ("password", "服务器的登录口令为“§”。"),
    ("token", "我的密钥：§"),
    ("hex", "这是我的 API key §，帮我配置一下"),
    ("chosen", "the wifi pw is §"),
    ("chosen", "账号 admin，密码 §"),
    # Decorated
    ("password", "> db.internal:5432:*:postgres:§\n< db.internal:5432:*:postgres:old"),
    ("token", "\x1b[35m.env\x1b[m\x1b[36m:\x1b[m\x1b[01;31mAPI_KEY\x1b[m=§"),
    ("password", "    12\t- name: REDIS_PASSWORD\n    13\t  value: §"),
    ("token", "  41 |   apiKey:\n  42 |     '§',"),
    ("password", "     3→machine ftp.example.com\n     4→login bob\n     5→password §"),
    ("password", "\x1b[32mINFO\x1b[0m generated admin password \x1b[1m§\x1b[0m"),
    ("token", "+| service | token |\n+|---|---|\n+| search | § |"),
    ("token", '\x1b[1;34m"token"\x1b[0m\x1b[1;39m: \x1b[0m\x1b[0;32m"§"\x1b[0m'),
    # Commands
    ("password", "sshpass -p '§' ssh deploy@10.0.3.4"),
    ("password", "redis-cli -h cache -a § ping"),
    ("token", "helm install app ./chart --set auth.adminPassword=§"),
    ("password", "mongosh --username root --password=§ admin"),
    ("password", "echo 'deploy:§' | chpasswd"),
    ("password", "echo § | sudo -S systemctl restart nginx"),
    ("password", "mysqldump -h db.internal -u backup -p§ shop > shop.sql"),
    ("password", "sqlplus scott/§@orcl"),
    ("password", "docker login -u ci -p § registry.example.com"),
    ("base64", "aws configure set aws_secret_access_key §"),
    ("password", "mosquitto_pub -h broker -u sensor -P § -t temp -m 21"),
    ("password", "net use Z: \\\\files\\team /user:CORP\\bob §"),
    ("password", "smbclient //nas/share -U 'alice%§'"),
    ("token", "vault login §"),
    ("hex", "curl -H 'X-Auth-Key: §' https://api.example.com/zones"),
    ("hex", "wandb login §"),
    ("password", "nmcli dev wifi connect Office password §"),
    ("password", "ldapsearch -x -D cn=admin,dc=corp -w § -b dc=corp"),
    # Credential files
    ("password", "$ cat ~/.pgpass\ndb.internal:5432:shop:app:§"),
    ("password", "[client]\nuser=root\npassword=§"),
    ("hex", '{"username":"alice","key":"§"}'),
    ("base64", "[remote]\ntype = sftp\nuser = alice\npass = §"),
    ("base64", "[Interface]\nAddress = 10.8.0.2/24\nPrivateKey = §"),
    ("base64", "users:\n- name: admin\n  user:\n    client-key-data: §"),
    ("password", "RELEASE_STORE_FILE=app.jks\nRELEASE_KEY_PASSWORD=§"),
    ("base64", "apiVersion: v1\nkind: Secret\ndata:\n  db-pass: §"),
    ("password", "account default\nhost smtp.example.com\nuser alice\npassword §"),
    ("base64", '{"auths": {"registry.example.com": {"auth": "§"}}}'),
    # Code and configuration
    ("symbols", "define('DB_PASSWORD', '§');"),
    ("token", '<add key="PaymentApiKey" value="§" />'),
    ("password", "POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-§}"),
    ("password", 'requests.get(url, auth=("alice", "§"))'),
    ("token", 'headers.put("x-api-key", "§");'),
    ("password", 'dataSource.setPassword("§");'),
    ("password", 'dsn := "app:§@tcp(db:3306)/shop"'),
    ("token", "ENV APP_SECRET_KEY §"),
    ("hex", 'secret_key_base: <%= ENV.fetch("SECRET_KEY_BASE") { "§" } %>'),
    ("base64", 'cipher = Fernet(b"§")'),
    ("password", "spring.datasource.password=${DB_PASS:§}"),
    ("token", 'key = os.environ.get("SERVICE_API_KEY", "§")'),
    ("password", 'def connect(host, user="app", password: str = "§"):'),
    ("token", "webhook_secret: >-\n  §"),
    ("password", 'variable "db_password" {\n  type    = string\n  default = "§"\n}'),
    ("token", 'proxy_set_header X-Internal-Token "§";'),
    ("token", 'parser.add_argument("--api-key", default="§")'),
    ("token", 'const CLIENT_SECRET: &str = "§";'),
    ("password", 'DriverManager.getConnection(url, "root", "§");'),
    ("password", '#define WIFI_PASS "§"'),
    # Tables
    (
        "token",
        "+----+---------+-------+\n| id | service | token |\n+----+---------+-------+\n|  7 | mailer  | § |\n+----+---------+-------+",
    ),
    ("password", "| Setting | Value |\n|---|---|\n| Admin password | `§` |"),
    ("password", "| user | password | role |\n|---|---|---|\n| alice | § | admin |"),
    ("password", " id | login |   password\n----+-------+--------------\n  1 | bob   | §\n(1 row)"),
    ("password", "Benutzer;Rolle;Password\nanna;admin;§"),
    ("password", "<tr><td>Password</td><td>§</td></tr>"),
    ("token", "name,api_key,created\nbilling,§,2025-03-01"),
    # Sentences
    ("token", "Here's my API key: §"),
    ("token", "Invalid API key provided: §. Check your settings."),
    ("hex", "My key for the weather service is §, please put it in the config."),
    ("token", "§ is the client secret, keep it out of git."),
    ("token", "请使用令牌 § 调用接口。"),
    ("password", "数据库密码是§，请不要外传。"),
    ("password", "Log in as admin with password §."),
    ("password", "Unseal Key 1: §"),
    ("hex", "Please use the following password to proceed to installation:\n\n§\n"),
    ("token", "**Secret key:** `§`"),
    ("chosen", "把密码改成§就可以了"),
    ("token", "Use § as the token for the staging server."),
    # Decorated
    ("password", "+ sshpass -p § scp build.tgz deploy@web1:/srv"),
    ("password", "\x1b[36mpassword\x1b[0m: \x1b[33m§\x1b[0m"),
    ("password", "1: user,password\n2: carol,§"),
    ("token", '+variable "api_token" {\n+  default = "§"\n+}'),
    ("password", "-  password: changeme\n+  password: §"),
    ("password", "\x1b[1m$\x1b[0m mysql -u root \x1b[33m-p\x1b[0m§"),
    ("token", "\x1b[32m+\x1b[m\x1b[32mSECRET_TOKEN = '§'\x1b[m"),
    ("password", "config/db.yml:14:  passwd: §"),
]
