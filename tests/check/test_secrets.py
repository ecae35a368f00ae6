"""People post reports in public."""

import shlex
import sys

import pytest
from support.checking import CPUS, PAIR
from support.running import PROGRAMS, ompplace

from ompplace._check.process import public_name
from ompplace._check.secrets import without_secrets

SECRETS = """
    postgres://bob:hunter2@db/x
    --db=postgres://bob:hun/t@hunter2@db
    --db redis://:hunter2@db:6379/0
    DATABASE_URL=mysql+pymysql://bob:hunter2@db
    https://hunter2@git.example/repo
    bob:hunter2@tcp(db)/x
    bob/hunter2@oracle
    --secret-key=hunter2
    --secret-key hunter2
    --secretKey hunter2
    --api-key first hunter2
    --password -hunter2
    --hf_token hunter2
    --tokens hunter2
    --auth hunter2
    --key hunter2
    --db-pass hunter2
    --accesskey hunter2
    AWS_SECRET_ACCESS_KEY=hunter2
    PGPASSWORD=hunter2
    MYSQL_PWD=hunter2
    -e AWS_SECRET_ACCESS_KEY=hunter2
    --env=AWS_SECRET_ACCESS_KEY=hunter2
    -Dspring.datasource.password=hunter2
    +wandb.key=hunter2
    -H 'Authorization: Bearer hunter2'
    --header=Authorization:hunter2
    '--header=X-Api-Key: hunter2'
    Authorization: Bearer hunter2
    Bearer hunter2
    -H 'Cookie: session=hunter2'
    '{"user": "bob", "password": "hunter2"}'
    --config '{"pass":"hunter2"}'
    'host=db user=bob password=hunter2'
    'Server=db;Uid=bob;Pwd=hunter2'
    https://bucket.example/file?X-Amz-Signature=hunter2
    https://example.org/file?t=hunter2
    -c 'curl -u bob:hunter2 example.org'
    -c 'login("postgres://bob:hunter2@db")'
    -u bob:hunter2
    -p hunter2
    -phunter2
    hf_hunter2abcdefgh
    --login sk-proj-hunter2abcdefgh
    https://hooks.example/services/T0/B0/hunter2X9aQ7mZ4kL8pW3
"""
HARMLESS = """
    python -u train.py --lr 0.1 --epochs=3
    --use-auth-token --lr 0.1
    --no-secret --lr=0.1 data.csv
    vllm serve meta-llama/Llama-3.1-8B-Instruct --max-num-batched-tokens 512 --tokenizer gpt2 -tp 2 -pp 2
    --max-tokens=5 --author bob --keyframes 3 --bypass-cache yes
    Qwen/Qwen2.5-Coder-32B-Instruct BertForSequenceClassification
    gunicorn -w 4 -b 127.0.0.1:8000 app:create_app() -p 8080
    --url http://localhost:8000/v1 bob@example.org
    -c 'print(1 + 1)'
"""


@pytest.mark.parametrize("line", SECRETS.strip().split("\n"))
def test_hidden(line):
    shown = without_secrets(["program", *shlex.split(line), "--lr", "0.1"])
    assert "hunter2" not in " ".join(shown) and shown[0] == "program" and shown[-2:] == ["--lr", "0.1"]


@pytest.mark.parametrize("line", HARMLESS.strip().split("\n"))
def test_kept(line):
    assert without_secrets(shlex.split(line)) == shlex.split(line)


def test_a_name_that_is_cut_in_the_middle_of_a_secret():
    assert public_name("pg://bob:hunter", "pg://bob:hunter2@db") == "pg://SECRET@db"
    assert public_name("VLLM::Worker_TP", "VLLM::Worker_TP0") == "VLLM::Worker_TP"


@pytest.mark.parametrize("has_title", [False, True])
def test_none_is_printed(native, start, has_title):
    code = f"import sys, teams; sys.argv.append(teams.load({str(native.library('gnu'))!r}))\n"
    if has_title:
        pytest.importorskip("setproctitle")
        code += "import setproctitle; setproctitle.setproctitle(' '.join(sys.argv[1:-1]))\n"
    words = ["a://b:hunter2@db", "--secret-key=hunter2", "--lr", 0.1, "Authorization: Bearer hunter2"]
    command = ["taskset", "-c", CPUS[0], sys.executable, "-c", code + "sys.argv[-1].team_spin(2)", *words]
    victim = start(*command, env={"OMP_API_TOKEN": "hunter2"}, cwd=PROGRAMS, ready=1)
    for verb in (["check"], ["fix", "--dry-run", "--cpus", PAIR]):
        for form in ([], ["--json"]):
            text = ompplace(*verb, *form, victim.pid, status=1).stdout
            assert "stacked-threads" in text and "--lr" in text and "hunter" not in text
