"""A private certificate authority and the broker's certificate, made by the openssl command."""

import ipaddress
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from controlplane.errors import ControlPlaneError

_DAYS = "3650"
_NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", "key")
_AUTHORITY = "basicConstraints = critical,CA:true\nkeyUsage = critical,keyCertSign,cRLSign\n"
_SERVER = "basicConstraints = CA:false\nkeyUsage = critical,digitalSignature\nextendedKeyUsage = serverAuth\n"


class Signed(NamedTuple):
    certificate: str
    key: str


def _openssl(folder: Path, *words: str) -> None:
    try:
        subprocess.run(["openssl", *words], cwd=folder, check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise ControlPlaneError("making certificates needs the openssl command; install it") from None
    except subprocess.CalledProcessError as error:
        raise ControlPlaneError(f"openssl {words[0]} failed: {error.stderr.strip()[-300:]}") from None


def _sign(subject: str, extensions: str, authority: Signed | None) -> Signed:
    with tempfile.TemporaryDirectory() as scratch:
        folder, signer = Path(scratch), ["-signkey", "key"]
        if authority:
            (folder / "authority").write_text(authority.certificate + authority.key)
            signer, extensions = ["-CA", "authority"], f"{extensions}authorityKeyIdentifier = keyid\n"
        (folder / "extensions").write_text(f"{extensions}subjectKeyIdentifier = hash\n")
        _openssl(folder, "req", "-new", *_NEW_KEY, "-subj", f"/CN={subject}", "-out", "request")
        terms = ["-days", _DAYS, "-set_serial", f"0x{os.urandom(15).hex()}", "-extfile", "extensions"]
        _openssl(folder, "x509", "-req", "-in", "request", *signer, *terms, "-out", "certificate")
        return Signed((folder / "certificate").read_text(), (folder / "key").read_text())


def new_authority() -> Signed:
    return _sign(f"controlplane authority {os.urandom(4).hex()}", _AUTHORITY, None)


def server_certificate(authority: Signed, hosts: Sequence[str]) -> Signed:
    return _sign("controlplane broker", f"{_SERVER}subjectAltName = {','.join(map(_alt_name, hosts))}\n", authority)


def _alt_name(host: str) -> str:
    try:
        return f"IP:{ipaddress.ip_address(host)}"
    except ValueError:
        return f"DNS:{host}"
