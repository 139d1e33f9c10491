"""Writes the file that makes Prometheus require OBSERVER_READ_TOKEN, which it accepts only as a bcrypt hash."""

import json
import os
import sys
from pathlib import Path

import bcrypt

# bcrypt uses no more of a password.
MAX_PASSWORD_BYTES = 72

password = os.fsencode(os.environ["OBSERVER_READ_TOKEN"])[:MAX_PASSWORD_BYTES]
path = Path(sys.argv[1])
# JSON is YAML.
path.write_text(json.dumps({"basic_auth_users": {"observer": bcrypt.hashpw(password, bcrypt.gensalt(10)).decode()}}))
path.chmod(0o644)
