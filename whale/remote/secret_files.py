"""Recognise the files and folders that hold credentials, by their usual names or by a private key inside."""

from __future__ import annotations

import re
from pathlib import Path

# In lower case. A * stands for any part of one name.
_NAMES = (
    # Environment files
    *(".env", ".env.*", ".env-*", ".env_*", "*.env", ".envrc", ".flaskenv"),
    # Private keys, and stores of them
    *(".ssh", ".gnupg", "id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*"),
    *("*.key", "*.pem", "*.ppk", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore"),
    # Clouds and clusters
    *(".aws", ".azure", ".config/gcloud", ".kube", "kubeconfig", ".docker/config.json", ".boto", ".s3cfg"),
    *("credentials.json", "*_credentials.json", "client_secret*.json", ".vault-token", "*.tfstate"),
    *("*.tfstate.backup", "*.tfvars", ".terraformrc"),
    # Other tools' passwords and tokens
    *(".netrc", "_netrc", ".pgpass", ".pypirc", ".npmrc", ".git-credentials", ".config/gh", ".dvc/config.local"),
    *(".kaggle", "kaggle.json", ".huggingface/token", "huggingface/token", "huggingface/stored_tokens"),
    *(".hf_token", ".comet.config", "clearml.conf", ".databrickscfg", ".modal.toml", "rclone.conf", ".my.cnf"),
    *(".secrets", "secrets.toml", ".secrets.toml", "secrets.json", "secrets.yaml", "secrets.yml"),
    # Commands, which were often typed with a token
    *(".bash_history", ".zsh_history", ".python_history"),
)
_NAMED = re.compile("/(" + "|".join(re.escape(name).replace(r"\*", "[^/]*") for name in _NAMES) + r")\Z")
_PUBLIC_SUFFIXES = (".pub", ".example", ".sample", ".template")
# A line break follows the heading of a real key, also inside JSON, but not where code only names the heading.
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY( BLOCK)?-----([\r\n]|\\[rn]|\Z)|\APuTTY-User-Key-File-")
_PUBLIC_PEM = re.compile(rb"-----BEGIN [A-Z0-9 ]*(CERTIFICATE|PUBLIC KEY)-----")
_LARGEST_KEY_FILE_BYTES = 2**16  # larger files are data, and are not searched


def has_secret_name(path: Path) -> bool:
    ending = f"/{path.parent.name}/{path.name}".lower()
    return not ending.endswith(_PUBLIC_SUFFIXES) and _NAMED.search(ending) is not None


def is_secret(path: Path) -> bool:
    if not path.is_file():
        return has_secret_name(path)
    is_pem = path.suffix.lower() == ".pem"
    if is_pem or path.stat().st_size <= _LARGEST_KEY_FILE_BYTES:
        content = path.read_bytes()
        if _PRIVATE_KEY.search(content):
            return True
        if is_pem and _PUBLIC_PEM.search(content):
            return False
    return has_secret_name(path)
